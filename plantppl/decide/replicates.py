"""Which group, replicate and block each series, leaf or frame belongs to."""

import re
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import pandas as pd
import xarray as xr

from plantppl.errors import InputError
from plantppl.models.columns import get_series_labels
from plantppl.names import find_name, resolve_name
from plantppl.timeseries.grid import to_step_grid

MAX_GROUPS = 200
DEFAULT_BLOCK_COLUMN = "block"
LABEL_SEPARATOR = ":"
NAME_FIELD = re.compile(r"[^\W\d_]*\d+|[^\W\d_]+")  # such as bed01, 7 or north
MAX_NAME_FIELDS = 8


def attach_labels(values: xr.DataArray, data: Any, names: list[str | None]) -> xr.DataArray:
    """Return `values` with the columns `names` of `data` as coordinates."""
    if not isinstance(data, xr.Dataset):
        return values
    steps = to_step_grid(data) if "series" in values.dims else None
    for name in (name for name in names if name and name not in values.dims):
        column = data[resolve_name(name, data.variables)] if steps is None else get_series_labels(steps, name)
        if set(column.dims) <= set(values.dims):
            values = values.assign_coords({column.name: column.variable})
    return values


def find_block_column(values: xr.DataArray, data: Any) -> str | None:
    """Return the name of the default block column, if `values` or `data` has it."""
    return find_name(
        DEFAULT_BLOCK_COLUMN, {*values.coords, *(data.variables if isinstance(data, xr.Dataset) else ())}
    )


def format_label(label: Any) -> Any:
    """Return a whole float as an integer, because a table's 8300 is read as 8300.0."""
    return int(label) if isinstance(label, float) and label.is_integer() else label


def join_labels(labels: Any) -> str:
    """Return the name of a combination of labels or columns, such as "A:dry"."""
    return LABEL_SEPARATOR.join(str(format_label(label)) for label in labels)


def combine_columns(values: xr.DataArray, names: list[str]) -> xr.DataArray:
    """Return `values` with a coordinate `join_labels(names)` for the combinations of the coordinates `names`."""
    for name in names:
        if (
            values[name].ndim != 1
            or values[name].dims != values[names[0]].dims
            or "draw" in values[name].dims
        ):
            raise InputError(f"Each series, leaf or frame needs one value of '{name}'.")
    if len(names) == 1:
        return values
    table = pd.DataFrame({name: values[name].values for name in names}, dtype=object)
    labels = table.agg(join_labels, axis=1).where(table.notna().all(axis=1))
    if labels.nunique() != len(table.dropna().drop_duplicates()):
        raise InputError(
            f"Labels of {names} contain '{LABEL_SEPARATOR}', so two groups get one name. Rename them."
        )
    return values.assign_coords({join_labels(names): (values[names[0]].dims, labels.to_numpy(object))})


def build_design_table(
    values: xr.DataArray, data: Any, by: str, unit: str | None, block: str | None
) -> pd.DataFrame:
    """Return the `group`, `unit`, `replicate` and `block` code of each series, leaf or frame.

    Units weigh equally in a group. Without `block`, all have the same code.
    """
    member_dim = values[by].dims[0]
    column: Hashable
    if unit:
        column = resolve_name(unit, {member_dim: None, **values.coords})
    else:
        column = "series" if "series" in values.coords else member_dim
    if values[column].dims != (member_dim,):
        raise InputError(f"Each {member_dim} needs one value of '{column}'.")
    table = pd.DataFrame({"group": values[by].values})
    table["unit"] = table.index if column == member_dim else values[column].values
    blocks = pd.Series(0, table.index)
    if block:
        if values[block].dims != (member_dim,):
            raise InputError(f"Each {member_dim} needs one value of '{block}'.")
        blocks = pd.Series(pd.factorize(values[block].values, use_na_sentinel=False)[0])
    if (is_unlabeled := table.isna().any(axis=1)).any():
        warnings.warn(f"Left out {is_unlabeled.sum()} {member_dim}(s) with no '{by}' or unit.", stacklevel=3)
    table = table.dropna()
    if not 2 <= (count := table["group"].nunique()) <= MAX_GROUPS:
        raise InputError(f"'{by}' has {count} distinct value(s). A contrast takes 2 to {MAX_GROUPS} groups.")

    table = table.assign(block=blocks)
    if block and (table.groupby(["group", "unit"])["block"].nunique() > 1).any():
        table["block"] = 0  # the units are coarser than the blocks, so they are the replicates
    shared_blocks = set.intersection(*table.groupby("group")["block"].agg(set))
    if unit or (len(shared_blocks) == table["block"].nunique() > 1):
        return table.assign(replicate=table["unit"])
    return table.assign(replicate=_infer_replicates(table[["group", "unit"]], values, data, by, column))


def _infer_replicates(
    table: pd.DataFrame, values: xr.DataArray, data: Any, by: str, unit: Hashable
) -> pd.Series:
    """Return the coarsest column, or else part of the units' names, that is nested in the groups; or the units."""
    # Beds nested in a treatment look like the cells of a factorial trial. Treating them as beds is conservative.
    variables = {**(data.variables if isinstance(data, xr.Dataset) else {}), **values.coords}
    columns = {
        name: pd.Series(variable.values)[table.index]
        for name, variable in variables.items()
        if variable.sizes == values[by].sizes
    }
    nested_columns = {name: labels for name, labels in columns.items() if _is_nested(table, labels)}
    if nested_columns:
        name = min(nested_columns, key=lambda name: nested_columns[name].nunique())
        warnings.warn(
            f"Several {unit} share a '{name}' within one '{by}', so the general interval counts each '{name}' as "
            f"one replicate. Confirm that with unit='{name}' (--unit), or pass unit='{unit}' if each is its own.",
            stacklevel=4,
        )
        return nested_columns[name]

    name_parts = _split_names(pd.Series(values[unit].values)[table.index], table["group"])
    nested_parts = [labels for labels in name_parts if _is_nested(table, labels)]
    if not nested_parts:
        return table["unit"]
    labels = min(nested_parts, key=pd.Series.nunique)
    warnings.warn(
        f"Several {unit} share a part of their name, such as '{labels.iloc[0]}', within one '{by}', so the general "
        f"interval counts those as one replicate. Pass unit='{unit}' (--unit) if each is its own.",
        stacklevel=4,
    )
    return labels


def _split_names(names: pd.Series, groups: pd.Series) -> Iterator[pd.Series]:
    """Yield the prefixes and suffixes of `names` that may identify a replicate, such as bed01 of bed01-truss2."""
    if pd.api.types.infer_dtype(names) != "string":
        return
    fields = names.str.findall(NAME_FIELD)
    for ordered_fields, order in ((fields, 1), (fields.str[::-1], -1)):
        for length in range(1, min(fields.str.len().max(), MAX_NAME_FIELDS)):
            # A word that recurs in several groups, such as dry in A-dry-1, is the level of a crossed factor.
            last_field = ordered_fields.str[length - 1].fillna("").astype(str)
            is_word = last_field.str.isalpha() & (last_field.str.len() > 1)
            if not (is_word.all() and groups.groupby(last_field).nunique().min() > 1):
                yield ordered_fields.str[:length].str[::order].str.join("-")


def _is_nested(table: pd.DataFrame, labels: pd.Series) -> bool:
    """Return whether `labels` cluster whole units, by design rather than by ties, and subdivide every group."""
    is_measurement = labels.dtype.kind in "Mm" or (labels.dtype.kind == "f" and (labels % 1).any())
    if is_measurement or labels.isna().any():
        return False
    assignments = table.assign(label=labels).drop_duplicates()
    return (
        assignments.groupby("group")["label"].nunique().min() > 1
        and assignments["label"].value_counts().median() >= 2
        and assignments["unit"].is_unique
        and assignments.drop_duplicates(["group", "label"])["label"].is_unique
    )
