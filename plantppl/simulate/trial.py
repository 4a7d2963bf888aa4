"""A genotype trial on a phenotyping platform, with the true genotype means and heritability."""

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr

from plantppl.timeseries.grid import GRID_DIMS

START_DATE = np.datetime64("2025-04-01", "ns")
NOISE_SD = 0.05  # all sds are on the log scale


def trial(
    *,
    genotypes: int = 40,
    replicates: int = 3,
    treatments: Sequence[str] = ("watered", "drought"),
    days: int = 40,
    labels_per_plant: int | None = None,
    genotype_sd: float = 0.12,
    spatial_sd: float = 0.12,
    seed: int = 0,
) -> xr.Dataset:
    """Simulate plants on a grid in randomized complete blocks, as `read_series` would return them.

    Each genotype has its own logistic growth curve. Every treatment after the first slows growth from a third of
    the way in, by an amount that varies by genotype. A gradient and a warm spot act increasingly over time, and
    each plant departs from its genotype by a constant and a random walk.

    Args:
        genotypes: The number of genotypes.
        replicates: The number of blocks. Each has one plant of every genotype in every treatment.
        treatments: The treatment names.
        days: The length of each series.
        labels_per_plant: The number of random days on which `biomass` is measured; by default every day.
        genotype_sd: The sd of the genotypes' log final biomass.
        spatial_sd: The sd of the spatial effect on log biomass, on the last day.
        seed: The random seed.

    Returns:
        A Dataset of `genotypes * replicates * len(treatments)` series. On (series, step) it has `biomass` in g,
            the sensor `leaf_area` in cm², and `true_biomass`. On (series) it has `genotype`, `treatment`, `block`,
            `row` and `column`. `true_genotype_mean` (series, step) is the expected biomass of the series' genotype
            in its treatment, over all positions. `true_heritability` (step) is that of the genotype means of log
            biomass over all treatments.
    """
    rng = np.random.default_rng(seed)
    cell_count = genotypes * len(treatments)
    cell = np.concatenate([rng.permutation(cell_count) for _ in range(replicates)])
    genotype, treatment = np.divmod(cell, len(treatments))
    series_count = len(cell)
    block = np.arange(series_count) // cell_count
    row, column = np.divmod(np.arange(series_count), math.ceil(series_count**0.5))
    age = np.linspace(0, 1, days)

    size, midpoint, rate = genotype_sd * rng.normal(size=(3, genotypes, 1))
    genetic = size - np.log1p(np.exp(-6 * np.exp(0.2 * rate) * (age - 0.55 - 0.1 * midpoint)))
    stress_duration = (1.5 * age - 0.5).clip(min=0)
    interaction = rng.normal(0, 0.06 * (len(treatments) > 1), (cell_count, 1)) * stress_duration
    cell_mean = (
        math.log(200) + genetic[genotype] + interaction[cell] - 0.5 * treatment[:, None] * stress_duration
    )

    y, x = row / max(row.max(), 1), column / max(column.max(), 1)
    spot_y, spot_x = rng.uniform(0.2, 0.8, 2)
    surface = x + 0.5 * y + np.exp(-((y - spot_y) ** 2 + (x - spot_x) ** 2) / 0.08)
    surface = spatial_sd * (surface - surface.mean()) / surface.std()
    block_effect = rng.normal(0, 0.03, replicates)
    environment = surface[:, None] * (0.3 + 0.7 * age) + (block_effect - block_effect.mean())[block, None]
    plant = rng.normal(0, 0.12, (series_count, 1)) + rng.normal(
        0, 0.08 / days**0.5, (series_count, days)
    ).cumsum(1)

    true_biomass = np.exp(cell_mean + environment + plant)
    biomass = true_biomass * rng.lognormal(-(NOISE_SD**2) / 2, NOISE_SD, plant.shape)
    leaf_area = 60 * true_biomass**0.8 * rng.lognormal(0, 0.04, (genotypes, 1))[genotype]
    leaf_area *= rng.lognormal(0, NOISE_SD, plant.shape)
    if labels_per_plant is not None:
        biomass[rng.random(plant.shape).argsort(1) >= labels_per_plant] = np.nan
    error_variance = (
        interaction.var(0) / len(treatments) + (plant.var(0) + NOISE_SD**2) * genotypes / series_count
    )
    time = np.broadcast_to(START_DATE + np.arange(days) * np.timedelta64(1, "D"), plant.shape)
    return xr.Dataset(
        {
            "biomass": (GRID_DIMS, biomass, {"units": "g"}),
            "leaf_area": (GRID_DIMS, leaf_area, {"units": "cm²"}),
            "genotype": ("series", np.array([f"G{index + 1:03}" for index in genotype], object)),
            "treatment": ("series", np.array(treatments, object)[treatment]),
            "block": ("series", block + 1),
            "row": ("series", row + 1),
            "column": ("series", column + 1),
            "true_biomass": (GRID_DIMS, true_biomass, {"units": "g"}),
            "true_genotype_mean": (
                GRID_DIMS,
                np.exp(cell_mean) * np.exp(environment + plant).mean(0),
                {"units": "g"},
            ),
            "true_heritability": ("step", genetic.var(0) / (genetic.var(0) + error_variance)),
        },
        {
            "series": [f"plant{index + 1:04}" for index in range(series_count)],
            "step": np.arange(days),
            "time": (GRID_DIMS, time.copy()),
        },
    )
