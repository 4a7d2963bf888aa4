import numpy as np
import pyro
import pytest
import torch
import xarray as xr
from scipy.ndimage import gaussian_filter

import plantppl as pp
from plantppl.evaluate.segmentation import iou
from plantppl.measures import Fraction, Volume
from plantppl.models.segmentation import volumes


def test_kriging_infers_unobserved_slices_of_static_volume(short_calibration, tmp_path):
    rng = np.random.default_rng(0)
    truth = gaussian_filter(rng.normal(size=(33, 40, 40)), 3) > 0.02
    image = truth + 0.2 * rng.normal(size=truth.shape)
    is_observed = np.arange(33) % 4 == 0
    fraction = truth.mean((1, 2))
    data = xr.Dataset({"image": (("z", "y", "x"), np.where(is_observed[:, None, None], image, np.nan))})
    data["fraction"] = ("z", np.where(is_observed, fraction, np.nan))
    model = pp.Segmentation(["pore", "grain"], {"fraction": Fraction("grain")}).fit(data, steps=100)
    model.save(tmp_path / "m.nc")
    result = pp.load(tmp_path / "m.nc").predict(data)

    nearest = truth[(np.arange(33) + 2) // 4 * 4]
    nearest_iou = (nearest & truth)[~is_observed].sum() / (nearest | truth)[~is_observed].sum()
    assert iou(result.isel(z=~is_observed), truth[~is_observed])["grain"] > nearest_iou
    error = (result.image[:, 0].values - image)[~is_observed]
    assert (
        error.std()
        < (data.image.interpolate_na("z", use_coordinate=False).values - image)[~is_observed].std()
    )
    assert result.image_sd[~is_observed].mean() == pytest.approx(error.std(), rel=0.25)
    assert result.image_sd[4] < result.image_sd[5] < result.image_sd[6]
    uncertainty = 1 - result.probability.max("label").mean(["y", "x"]).values
    assert uncertainty[0::4].mean() < uncertainty[1::4].mean() < uncertainty[2::4].mean()
    assert result.fraction_whole_lower[0] < fraction.mean() < result.fraction_whole_upper[0]


def test_changing_volume_is_inferred_from_one_slice_per_time(short_calibration):
    def simulate_volume(**options):
        data = pp.simulate.volume(**options)
        return data.assign(size=data.cavity_fraction * 8 * 32 * 48 * 2)

    measures = {"size": Volume("cavity", slice_spacing=2), "slice_fraction": Fraction("cavity")}
    model = pp.Segmentation(["tissue", "cavity"], measures, slices=range(8)).fit(simulate_volume(), steps=120)
    data = simulate_volume(series=1, seed=1).drop_vars(list(measures))
    truth = simulate_volume(series=1, seed=1, whole=True)
    result = model.predict(data, all_slices=True)
    assert (result.inferred == ~truth["seen"]).all()
    is_late = (truth.time > 8).values
    assert iou(result.isel(frame=is_late), truth.true_mask[is_late])["cavity"] > 0.6
    assert abs(result["size"] / truth["size"] - 1)[is_late].mean() < 0.2
    early_result = model.predict(data.isel(frame=slice(3)), all_slices=True)
    xr.testing.assert_allclose(early_result, result.isel(frame=slice(24)))
    with pytest.raises(pp.InputError, match="slices="):
        model.predict(data.assign_coords(z=data.z + 8))


def test_covariance_fit_uses_only_buffered_slices(monkeypatch):
    """In z order, the four nearest earlier slices are the last four, so a larger buffer has no effect."""
    image = gaussian_filter(np.random.default_rng(0).normal(size=(12, 16, 16)), 2)
    data = xr.Dataset({"image": (("z", "y", "x"), image), "fraction": ("z", (image > 0).mean((1, 2)))})

    def fit_rates(buffer_size):
        monkeypatch.setattr(volumes, "MAX_BUFFERED_VALUES", buffer_size * 48 * 25)
        return (
            pp.Segmentation(["pore", "grain"], {"fraction": Fraction("grain")})
            .prepare(data)
            .fitted_state.slices.decorrelation_rates
        )

    assert (fit_rates(4) == fit_rates(12)).all() and (fit_rates(2) != fit_rates(12)).any()


def test_missing_slice_site_recovers_decorrelation_rates():
    data = pp.simulate.volume(series=1, steps=8, size=(16, 24))
    model = pp.Segmentation(["tissue", "cavity"], {"slice_fraction": Fraction("cavity")}).prepare(data)
    batch, offset = model.batch(data), model.pair.log_rate_offset

    def compute_log_likelihood(value):
        offset.data.fill_(value)
        return pyro.poutine.trace(model.pair.model).get_trace(batch).nodes["missing_slices"]["fn"].log_factor

    log_likelihoods = [compute_log_likelihood(value) for value in (-1.5, 0.0, 1.5)]
    assert log_likelihoods[1] > max(log_likelihoods[0], log_likelihoods[2])
    assert torch.autograd.grad(compute_log_likelihood(1.5), offset)[0].sum() < 0
