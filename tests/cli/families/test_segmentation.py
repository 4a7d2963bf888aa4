import numpy as np
import pandas as pd
import pytest
import xarray as xr
from PIL import Image

import plantppl as pp

MODEL_OPTIONS = "--classes", "soil,plant", "--measurements", "plant_fraction=fraction:plant", "--steps", 40
MODEL_OPTIONS += "--backbone", "color"


@pytest.fixture
def table_path(tmp_path):
    data = pp.simulate.rosette(plants=3, days=4, size=16)
    for file, image in zip(data.file.values, data.image.values, strict=True):
        Image.fromarray(np.uint8(255 * image.transpose(1, 2, 0))).save(tmp_path / file)
    columns = pp.to_table(data).rename(columns={"file": "image"})
    columns[["image", "series", "time", "plant_fraction"]].to_csv(tmp_path / "frames.csv", index=False)
    return tmp_path / "frames.csv"


def test_fit_predict_and_plot(cli, table_path, tmp_path):
    exit_code, text = cli("fit", "segmentation", table_path, *MODEL_OPTIONS, "-o", tmp_path / "model.nc")
    assert exit_code == 0 and "sequences" in text
    for output in ("out.csv", "out.nc"):
        assert cli("predict", tmp_path / "model.nc", table_path, "-o", tmp_path / output)[0] == 0
    assert pd.read_csv(tmp_path / "out.csv").plant_fraction.corr(pd.read_csv(table_path).plant_fraction) > 0.9
    assert len(list((tmp_path / "out_masks").glob("*.png"))) == 12
    result = xr.load_dataset(tmp_path / "out.nc").assign_coords(label=["$\\bad{$", "_plant"])
    figure = pp.plots.overlays(result, pp.read_frames(table_path), [0, 11])
    figure.savefig(tmp_path / "overlays.png")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["$\\bad{$", "_plant"]


def test_validate_scores_forest_baseline(cli, table_path):
    exit_code, text = cli("validate", "segmentation", table_path, *MODEL_OPTIONS, "--folds", 2)
    assert exit_code == 0 and "colour forest" in text


def test_invalid_measurement_error_shows_syntax(cli, table_path, tmp_path):
    settings = "--classes", "soil,plant", "--measurements", "a=share:plant"
    exit_code, text = cli("fit", "segmentation", table_path, *settings, "-o", tmp_path / "model.nc")
    assert exit_code == 2 and "share:lesion/leaf" in text


def test_segmentation_csv_keeps_table_columns(cli, table_path, tmp_path):
    columns = {"plant": [f"p{index}" for index in range(12)], "genotype": ["wt", "mutant"] * 6, "dose": 2.5}
    table = pd.read_csv(table_path).assign(**columns, label="A", height=3, width=4)
    table.to_csv(table_path, index=False)
    assert cli("fit", "segmentation", table_path, *MODEL_OPTIONS, "-o", tmp_path / "model.nc")[0] == 0
    assert cli("predict", tmp_path / "model.nc", table_path, "-o", tmp_path / "out.csv")[0] == 0
    actual = pd.read_csv(tmp_path / "out.csv")
    pd.testing.assert_frame_equal(actual[list(columns)], table[list(columns)])
    assert (actual["table_label"] == "A").all()
    with Image.open(next((tmp_path / "out_masks").iterdir())) as mask:
        assert mask.size == (16, 16)


def test_grid_is_stored_and_overridable(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = pp.simulate.rosette(plants=3, days=4, size=16)
    tray = data.image.values.reshape(3, 4, 3, 16, 16).transpose(0, 3, 1, 4, 2).reshape(48, 64, 3)
    Image.fromarray(np.uint8(255 * tray)).save("tray.png")
    rows, columns = np.indices((3, 4)).reshape(2, -1) + 1
    table = pd.DataFrame({"row": rows, "column": columns, "plant_fraction": data.plant_fraction.values})
    table.assign(image="tray.png").to_csv("pots.csv", index=False)
    fit_command = "fit", "segmentation", "pots.csv", *MODEL_OPTIONS, "-o", "model.nc"
    for options, message in (((), "data rows 1 and"), (("--grid", "3by4"), "ROWSxCOLUMNS")):
        exit_code, text = cli(*fit_command, *options)
        assert exit_code == 2 and message in text
    assert cli(*fit_command, "--grid", "3x4")[0] == 0
    assert cli("predict", "model.nc", "tray.png", "-o", "out.csv")[0] == 0
    actual = pd.read_csv("out.csv")
    assert actual[["row", "column"]].equals(table[["row", "column"]])
    assert actual.plant_fraction.corr(table.plant_fraction) > 0.9
    assert (tmp_path / "out_masks" / "tray_r3c4_mask.png").exists()
    for grid, frame_count in {"1x2": 2, "none": 1}.items():
        assert cli("predict", "model.nc", "tray.png", "--grid", grid, "-o", f"{grid}.csv")[0] == 0
        assert len(pd.read_csv(f"{grid}.csv")) == frame_count
