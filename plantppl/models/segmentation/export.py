"""The ArviZ groups of `Segmentation.posterior`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr

from plantppl.infer.export import ArvizGroups, check_draw_size, sample_pyro_groups
from plantppl.models.segmentation.measurement_model import EstimateTable
from plantppl.models.segmentation.prediction import SegmentationPredictor
from plantppl.models.segmentation.results import MapCollector, build_result_dataset, to_frame_variable


def build_segmentation_groups(
    predictor: SegmentationPredictor, draw_count: int, var_names: Sequence[str] | None
) -> ArvizGroups:
    """Sample the groups of the measurement model, and add `estimate` and `mask` to the posterior.

    Args:
        predictor: The predictor of the data. `mask` is sampled if it has `include_maps`.
        draw_count: The number of draws.
        var_names: The variables to include; by default, the noise parameters and `estimate`.
    """
    frames, module = predictor.frames, predictor.module
    collector = None
    if predictor.include_maps:
        check_draw_size("mask", draw_count, len(frames) * math.prod(frames.image_shape))
        collector = MapCollector(frames, module.classes)
    estimates, volume_rows = predictor.run_all_tasks([collector] if collector else [])

    measurement_model = module.readings
    requested_names = var_names or measurement_model.scales.shapes
    coords = {"measurement": list(module.measures)}
    groups = sample_pyro_groups(
        measurement_model.model,
        measurement_model.guide,
        estimates,
        draws=draw_count,
        coords=coords,
        var_names=[name for name in requested_names if name not in ("mask", "estimate")],
    )
    variables = {}
    if var_names is None or "estimate" in var_names:
        check_draw_size("estimate", draw_count, len(frames) * len(module.measures))
        samples = _sample_member_estimates(predictor, estimates, volume_rows, draw_count)
        variables["estimate"] = to_frame_variable(frames, samples, ("draw", "measurement"))
    if collector is not None:
        variables["mask"] = to_frame_variable(
            frames, _sample_masks(collector, draw_count), ("draw", "y", "x")
        )
    per_frame = build_result_dataset(frames, variables, module.classes).assign_coords(coords)
    return groups | {"posterior": groups.get("posterior", xr.Dataset()).merge(per_frame)}


def _sample_member_estimates(
    predictor: SegmentationPredictor, estimates: EstimateTable, volume_rows: np.ndarray, draw_count: int
) -> np.ndarray:
    """Return the estimates of one random member per draw, (frame, draw, measurement), in original units."""
    frame_rows = np.arange(len(predictor.frames))
    rows = np.where(predictor.is_volume_measure, volume_rows[:, None], frame_rows[:, None])
    values = estimates.member_values.numpy(force=True) * predictor.state.measurements.typical_size
    member_values = np.take_along_axis(values, rows[:, None], 0)
    return member_values[:, torch.randint(member_values.shape[1], (draw_count,)).numpy()]


def _sample_masks(collector: MapCollector, draw_count: int) -> np.ndarray:
    """Sample each pixel's class independently, (frame, draw, y, x); -1 outside the image."""
    cumulative_probs = torch.from_numpy(collector.arrays["probability"]).cumsum(1)[:, :-1]
    masks = [
        (torch.rand_like(cumulative_probs[:, :1]) > cumulative_probs).sum(1, dtype=torch.int8)
        for _ in range(draw_count)
    ]
    return np.where(collector.arrays["mask"][:, None] < 0, -1, torch.stack(masks, 1).numpy())
