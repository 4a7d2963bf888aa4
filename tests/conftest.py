import os
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import settings

# The tests run in several processes, and more threads than cores slows them all.
for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")
os.environ["MPLBACKEND"] = "Agg"
# Keep the tests out of the user's feature cache. The weights stay in the hub's cache.
ASSETS_DIRECTORY = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = ASSETS_DIRECTORY.name

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session")
def shared_data():
    data_directory = Path(__file__).parents[2] / "shared" / "data"
    if not data_directory.is_dir():
        pytest.skip("the real data is not part of the project, and ../shared/data is absent")
    return data_directory


@pytest.fixture
def three_threads():
    """Set the package's kernel thread count to 3. torch keeps one thread."""
    from plantppl.threads import thread_count_override

    token = thread_count_override.set(3)
    yield
    thread_count_override.reset(token)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Return a function that runs the command line in this process and returns (exit code, output)."""
    from plantppl.cli.app import main

    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # `main` replaces it

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["plantppl", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_command


@pytest.fixture(scope="session", params=["state-space", "stages", "topics", "segmentation"])
def family(request):
    """An unfitted model of each kind, a little data for it, and options for a short fit."""
    import plantppl as pp

    if request.param == "state-space":
        model = pp.StateSpace("brix", "stem", ["vpd", "truss"])
        data = pp.simulate.greenhouse(beds=2, trusses=2, days=20)
    elif request.param == "stages":
        model, data = pp.GrowthStages("stage", temperature="temp"), pp.simulate.field(years=2, plots=2)
    elif request.param == "topics":
        model, data = (
            pp.SpectralTopics(4, 8),
            pp.simulate.leaves(leaves=1, days=[9], size=(16, 24), bands=20)[0],
        )
    else:
        model = pp.Segmentation(["soil", "plant"], {"plant_fraction": pp.measures.Fraction("plant")})
        data = pp.simulate.rosette(plants=2, days=3, size=16)
    return model, data, {"steps": 6, "window": 2}


@pytest.fixture
def fake_backbone(monkeypatch, tmp_path):
    """Replace the network by a quick function of each patch's color. Return the grid shape of each call."""
    import joblib
    import torch

    from plantppl.models.segmentation import backbone

    grid_shapes = []

    def run_network(rgb, grid_shape, device):
        grid_shapes.append(grid_shape)
        colors = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(rgb) / 255, grid_shape).permute(1, 2, 0)
        frequencies = torch.arange(backbone.TOKEN_SIZE - 3) / 40
        return torch.cat([colors, (colors.repeat(1, 1, 127) * frequencies).sin()], -1)

    encoder = joblib.Memory(tmp_path / "features", verbose=0).cache(backbone._encode_tile, ignore=["device"])
    monkeypatch.setattr(backbone, "_run_network", run_network)
    monkeypatch.setattr(backbone, "_get_tile_encoder", lambda: encoder)
    return grid_shapes
