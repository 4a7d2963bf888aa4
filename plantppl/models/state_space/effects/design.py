"""The design of a trial: the factor levels and the position of each series, and the basis over age."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse
from scipy.interpolate import BSpline

from plantppl.errors import InputError
from plantppl.models.columns import get_series_labels, to_float_array
from plantppl.names import normalize_name

RESERVED_TERMS = ("spatial", "plant", "noise")  # the variance components besides the effects
MAX_BASIS_SIZE = 7
MAX_SPATIAL_FREQUENCY = 8  # half periods across the trial, summed over both axes
LEVEL_SEPARATOR = "\x1f"  # joins the labels of an interaction; unlike ":", it does not occur in a label


def split_effect(effect: str) -> list[str]:
    """Return the column names of an effect such as "genotype:treatment"."""
    return [name.strip() for name in effect.split(":")]


def add_main_effects(effects: Sequence[str]) -> list[str]:
    """Return the distinct `effects`, with the factors of each interaction before it."""
    terms = [term for effect in effects for term in (*split_effect(effect), effect)]
    return list({frozenset(split_effect(term)): term for term in terms}.values())


def read_factors(steps: xr.Dataset, effects: Sequence[str]) -> pd.DataFrame:
    """Return the text label of each series (row) for each column that `effects` name, or NaN where missing."""

    def format_label(value: object) -> str:
        return f"{value:.15g}" if isinstance(value, float) else str(value).strip()

    names = dict.fromkeys(name for effect in effects for name in split_effect(effect))
    labels = {
        name: pd.Series(get_series_labels(steps, name).values)
        .map(format_label, na_action="ignore")
        .astype(object)
        for name in names
    }
    return pd.DataFrame(labels, index=range(steps.sizes["series"]))


def read_positions(steps: xr.Dataset, names: Sequence[str]) -> np.ndarray:
    """Return the coordinates (series, axis) in the columns `names`, with NaN where missing."""
    columns = [to_float_array(get_series_labels(steps, name).values[:, None], name) for name in names]
    return np.array(columns).reshape(len(names), steps.sizes["series"]).T


def get_level_keys(factors: pd.DataFrame, effect: str) -> pd.Series:
    """Return each row's level of `effect`, or NaN if one of its labels is missing."""
    first, *others = (factors[name] for name in split_effect(effect))
    keys = first.astype("str").where(first.notna())
    for labels in others:
        keys = keys + LEVEL_SEPARATOR + labels.astype("str").where(labels.notna())
    return keys


@dataclass(frozen=True)
class TrialDesign:
    """The coefficients of a trial: the intercept, the levels of each effect, and the spatial features, in order.

    Attributes:
        levels: The level keys of each effect.
        position: The names of the row and column coordinates, or none.
        position_bounds: The minimum and maximum of each coordinate.
        frequencies: The half periods along each axis of each spatial feature. -1 is a linear trend.
        spatial_means: The mean of each spatial feature over the series of the trial.
        knots: The breakpoints of the B-spline basis, in steps.
        degree: Its degree.
    """

    levels: dict[str, list[str]]
    position: list[str]
    position_bounds: list[list[float]]
    frequencies: list[list[int]]
    spatial_means: list[float]
    knots: list[float]
    degree: int

    @classmethod
    def from_dataset(
        cls, steps: xr.Dataset, effects: Sequence[str], position: Sequence[str], label_steps: np.ndarray
    ) -> Self:
        """Collect the levels and positions in `steps`. `label_steps` are the distinct steps with a value."""
        factors, positions = read_factors(steps, effects), read_positions(steps, position)
        check_complete(steps, factors, position, positions)
        levels = {effect: sorted(set(get_level_keys(factors, effect))) for effect in effects}
        bounds = np.stack([positions.min(0), positions.max(0)], 1).tolist()
        frequencies = _list_frequencies(positions) if position else []
        if position and not frequencies:
            raise InputError(f"position={tuple(position)} has the same values for every series.")
        means = _evaluate_spatial_features(positions, bounds, frequencies).mean(0).tolist()
        size = min(len(label_steps), MAX_BASIS_SIZE)
        degree = 3 if size == MAX_BASIS_SIZE else min(size - 1, 1)
        knots = np.quantile(label_steps, np.linspace(0, 1, size - degree + 1)).tolist()
        return cls(levels, list(position), bounds, frequencies, means, knots, degree)

    @property
    def term_slices(self) -> dict[str, slice]:
        """The coefficient indices of each effect, then of "spatial". The intercept has index 0."""
        sizes = {effect: len(keys) for effect, keys in self.levels.items()}
        sizes |= {"spatial": len(self.frequencies)} if self.position else {}
        stops = (1 + np.cumsum(list(sizes.values()))).tolist()
        return {name: slice(stop - sizes[name], stop) for name, stop in zip(sizes, stops, strict=True)}

    @property
    def basis_centers(self) -> np.ndarray:
        """The Greville abscissa of each basis function, with the range of `knots` scaled to -1 to 1."""
        if not self.degree:
            return np.zeros(1)
        knots = np.interp(
            np.pad(self.knots, self.degree - 1, "edge"), [self.knots[0], self.knots[-1]], [-1, 1]
        )
        return np.convolve(knots, np.ones(self.degree) / self.degree, "valid")

    def evaluate_basis(self, ages: np.ndarray) -> np.ndarray:
        """Return the basis (age, basis function), which is constant outside the range of `knots`."""
        if not self.degree:
            return np.ones((len(ages), 1))
        knots = np.pad(self.knots, self.degree, "edge")
        return BSpline.design_matrix(np.clip(ages, knots[0], knots[-1]), knots, self.degree).toarray()

    def find_levels(self, factors: pd.DataFrame, effect: str) -> np.ndarray:
        """Return each row's index in `levels[effect]`, or -1 for an unseen or missing level."""
        keys, levels = get_level_keys(factors, effect), self.levels[effect]
        indices = pd.Index(levels).get_indexer(keys)
        # As for categorical drivers, another spelling of a label is the same level, unless that is ambiguous.
        normalized_levels = pd.Series(range(len(levels)), [normalize_name(level) for level in levels])
        normalized_levels = normalized_levels[~normalized_levels.index.duplicated(keep=False)]
        normalized_indices = keys.map(normalize_name, na_action="ignore").map(normalized_levels).fillna(-1)
        return np.where(indices >= 0, indices, normalized_indices).astype(int)

    def build_matrix(self, steps: xr.Dataset) -> sparse.csr_array:
        """Return the design matrix (series, coefficient). A term is all zero for an unseen level or no position."""
        factors = read_factors(steps, list(self.levels))
        blocks = [sparse.csr_array(np.ones((len(factors), 1)))]
        blocks += [
            build_indicator_matrix(self.find_levels(factors, effect), len(keys))
            for effect, keys in self.levels.items()
        ]
        if self.position:
            positions = read_positions(steps, self.position)
            features = _evaluate_spatial_features(positions, self.position_bounds, self.frequencies)
            blocks.append(sparse.csr_array(np.nan_to_num(features - self.spatial_means)))
        return sparse.hstack(blocks, format="csr")


def check_complete(
    steps: xr.Dataset, factors: pd.DataFrame, position: Sequence[str], positions: np.ndarray
) -> None:
    """Raise `InputError` if a series lacks a label in `factors`, or a coordinate in `positions`."""
    for name, values in [*factors.items(), *zip(position, positions.T, strict=True)]:
        if (is_missing := np.asarray(pd.isna(values))).any():
            raise InputError(
                f"'{name}' is missing for series '{steps['series'].values[is_missing.argmax()]}'. "
                "Every series of a trial needs a value for each column of effects and position."
            )


def build_indicator_matrix(codes: np.ndarray, level_count: int) -> sparse.csr_array:
    """Return the one-hot matrix (row, level) of `codes`, with a row of zeros for -1."""
    rows = np.flatnonzero(codes >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, codes[rows])), (len(codes), level_count))


def _list_frequencies(positions: np.ndarray) -> list[list[int]]:
    """Return the linear trends and the lowest frequencies that the distinct rows and columns can resolve."""
    row_count, column_count = (len(np.unique(axis)) for axis in positions.T)
    trends = [trend for trend, count in (([-1, 0], row_count), ([0, -1], column_count)) if count > 1]
    return trends + [
        [row, column]
        for row in range(min(row_count, MAX_SPATIAL_FREQUENCY + 1))
        for column in range(min(column_count, MAX_SPATIAL_FREQUENCY + 1 - row))
        if row or column
    ]


def _evaluate_spatial_features(
    positions: np.ndarray, bounds: list[list[float]], frequencies: list[list[int]]
) -> np.ndarray:
    """Return (series, feature): products of a cosine or a linear trend on each axis, of variance about 1."""
    if not frequencies:
        return np.zeros((len(positions), 0))
    low, high = np.array(bounds).T
    scaled = ((positions - low) / np.where(high > low, high - low, 1)).clip(0, 1)[:, None]
    frequency = np.array(frequencies)
    cosines = np.cos(np.pi * frequency * scaled) * np.where(frequency, 2**0.5, 1)
    return np.where(frequency < 0, 12**0.5 * (scaled - 0.5), cosines).prod(-1)
