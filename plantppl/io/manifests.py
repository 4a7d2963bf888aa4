"""Manifests (tables that list files), and the metadata columns of cubes, spectra and frames."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from plantppl.errors import InputError
from plantppl.io.paths import resolve_local_file
from plantppl.io.tables.cells import factorize_texts, unify_spellings
from plantppl.io.tables.reader import TableSource, read_table
from plantppl.names import find_name, normalize_name, resolve_name, to_list

DATE_COLUMNS = ("time", "date", "day")
NAME_COLUMNS = ("sample", "leaf", "plant", "series")
"""Columns of identifiers. `007` stays text and, as in other labels, `Leaf1` and `leaf1` get one spelling."""


def read_table_with_defaults(
    source: TableSource, options: dict[str, Any], **default_columns: Sequence[str]
) -> pd.DataFrame:
    """Call `read_table` with a reader's default `text` and `dates` columns. `options` take precedence."""
    user_columns = {
        normalize_name(name) for option in default_columns for name in to_list(options.get(option))
    }
    merged_options = {
        option: [*(name for name in names if name not in user_columns), *to_list(options.get(option))]
        for option, names in default_columns.items()
    }
    table = read_table(source, **(options | merged_options))
    for name in set(NAME_COLUMNS) & set(default_columns["text"]) - user_columns:
        if column := find_name(name, table.columns):
            codes, texts = factorize_texts(table[column])
            table[column] = table[column].map(dict(zip(texts, unify_spellings(codes, texts), strict=True)))
    return table


class Manifest:
    """A table whose cells are file paths, relative to the table's directory.

    Column names match in any letter case, and are renamed to the spellings passed here.

    Args:
        source: The path of the table, or a DataFrame.
        options: The user's options for `read_table`.
        path_column: The required column of file paths.
        text_columns: Columns to read as text.
        date_columns: Columns to read as dates.
        numeric_columns: Other columns that the reader uses.
    """

    def __init__(
        self,
        source: TableSource,
        options: dict[str, Any],
        *,
        path_column: str,
        text_columns: Sequence[str],
        date_columns: Sequence[str],
        numeric_columns: Sequence[str],
    ) -> None:
        self.name = "the table" if isinstance(source, pd.DataFrame) else str(source)
        self.directory = Path() if isinstance(source, pd.DataFrame) else Path(source).parent
        table = read_table_with_defaults(source, options, text=text_columns, dates=date_columns)
        resolve_name(path_column, table.columns, container_name=self.name)
        known_columns = (*text_columns, *date_columns, *numeric_columns)
        renames = {find_name(name, table.columns): name for name in known_columns}
        self.table = _drop_footnotes(table.rename(columns=renames), path_column)
        if self.table.empty:
            raise InputError(f"{self.name} has no rows. List one {path_column} on each row.")

    def get_texts(self, column: str) -> list[str]:
        """Return a column as text, with "" for blank cells, for R's NA and for an absent column."""
        cells = self.table.get(column, [None] * len(self.table))
        return ["" if pd.isna(cell) or cell == "NA" else str(cell).strip() for cell in cells]

    def resolve_path(self, cell: str) -> Path:
        """Return the file that `cell` names. Backslashes from Windows are accepted."""
        return resolve_local_file(cell if "://" in cell else self.directory / cell.replace("\\", "/"))

    @contextmanager
    def locate_errors(self, row_index: int) -> Iterator[None]:
        """Prefix an `InputError` with the manifest's name and row."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.name}, data row {row_index + 1}: {error}") from error


def _drop_footnotes(table: pd.DataFrame, path_column: str) -> pd.DataFrame:
    """Drop trailing rows whose only cell is a text that is not a path and occurs on no other row."""
    texts = table.drop(columns=path_column).select_dtypes(exclude=["number", "datetime"])
    is_unique = pd.DataFrame(
        {name: cells.notna() & ~cells.duplicated(keep=False) for name, cells in texts.items()}, table.index
    )
    return drop_trailing_rows(table, is_unique.any(axis=1) & (table.count(axis=1) == 1))


def drop_trailing_rows(table: pd.DataFrame, is_droppable: pd.Series) -> pd.DataFrame:
    """Drop the final run of rows for which `is_droppable` is true, such as "Exported on 3 May"."""
    return table[~is_droppable[::-1].cummin()[::-1]]


def to_netcdf_arrays(table: pd.DataFrame, reserved_names: Iterable[str]) -> dict[str, np.ndarray]:
    """Return the columns as arrays that netCDF can store. A reserved name gets the prefix "table_"."""
    reserved_names = set(reserved_names)
    return {
        f"table_{name}" if name in reserved_names else str(name): _to_netcdf_array(cells)
        for name, cells in table.items()
    }


def _to_netcdf_array(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "fiubcmM":
        return column.to_numpy()
    return np.array(["" if pd.isna(cell) else str(cell) for cell in column], dtype=str)
