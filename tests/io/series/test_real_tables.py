"""Compare the raw files of the public data sets with their tidy tables and documented anomalies."""

import numpy as np
import pandas as pd
import pytest

import plantppl as pp
from plantppl.io.tables.reader import read_table


@pytest.fixture
def load_dataset(shared_data):
    return lambda name: (
        shared_data / "series" / name / "raw",
        pd.read_csv(shared_data / "series" / name / "tidy.csv", parse_dates=["time"]),
    )


def assert_matches_tidy_table(data, tidy_table, columns):
    merged = tidy_table.merge(pp.to_table(data), "left", ["series", "time"], suffixes=("", "_read"))
    for name in columns:
        assert merged[name].notna().any()
        np.testing.assert_allclose(merged[f"{name}_read"], merged[name], rtol=1e-5)


def test_read_arizona_tomato_files(load_dataset):
    raw_directory, tidy_table = load_dataset("tomato-arizona")
    quality = raw_directory / "ECCherryTKubotaBuckFruitQuality.xls"
    data = pp.read_series(
        quality, ["Cultivar", "Treatment", "Replication"], columns={"Brix": "brix"}, missing=0
    )
    assert_matches_tidy_table(data, tidy_table, ["brix"])
    assert pp.read_series(raw_directory / "ECCherryTKubotaBuckLysimeter.xls", "TRT-REP")["In EC"].shape == (
        9,
        153,
    )
    assert (
        pp.read_series(raw_directory / "ECCherryTKubotaBuckYield.xls", ["Cult", "Treatment", "Rep"])[
            "kg m-2"
        ].count()
        == 270
    )
    assert len(read_table(raw_directory / "ECCherryTKubotaBuckPlantGrowth.xls", dates=["Date"])) == 648
    environment = raw_directory / "ECCherryTKubotaBuckEnvironment all.xls"
    with pytest.raises(pp.InputError, match="row .*'\"121' is not a number"):
        read_table(environment)
    table = read_table(environment, text=["PROG ID", "J DAY"])
    assert table["TIME"].isna().sum() == 118 and table["BOX"].min() > -6999


def test_read_wageningen_tomato_files(load_dataset):
    raw_directory, tidy_table = load_dataset("tomato-wageningen")
    columns = {
        "Heat_cons": "heating",
        "Irr": "irrigation",
        "Stem_thick": "stem_thickness",
        "drain_EC": "drain_ec",
    }
    paths = [
        path
        for name in ("Resources", "CropParameters", "LabAnalysis")
        for path in raw_directory.glob(f"*/{name}.csv")
    ]
    assert_matches_tidy_table(pp.read_series(paths).rename(columns), tidy_table, columns.values())
    assert read_table(raw_directory / "Reference/TomQuality.csv")["DMC_fruit"][2] == 9.59
    for path in raw_directory.glob("*/Production.csv"):
        if path.parent.name == "Reference":
            with pytest.raises(pp.InputError, match="row 2.*2019-02-14 is far"):
                pp.read_series(path)
        assert pp.read_series(path, start="2019-12-16")["ProdA"].count() > 20


def test_read_wheat_stage_files(load_dataset):
    raw_directory, tidy_table = load_dataset("wheat-stages")
    sources = [tidy_table.groupby("series", as_index=False).agg(site=("site", "first"), sown=("time", "min"))]
    for site in tidy_table["site"].unique():
        for name, file_keyword in (("temp", "temperature"), ("precip", "precipitation")):
            (path,) = raw_directory.glob(f"*_{site.lower()}_*{file_keyword}*")
            sources.append(
                pp.Source(path, where={"site": site}, columns={read_table(path).columns[-1]: name})
            )
    assert_matches_tidy_table(pp.read_series(sources, start="sown"), tidy_table, ["temp", "precip"])
    sites = raw_directory / "site_characteristics.ods"
    with pytest.raises(pp.InputError, match="sheet="):
        read_table(sites)
    for sheet in (0, 1):
        assert read_table(sites, sheet=sheet, dates=["Sowing Date"])["Sowing Date"][0] == pd.Timestamp(
            "2021-10-31"
        )


def test_read_blueberry_stage_files(load_dataset):
    raw_directory, tidy_table = load_dataset("blueberry-stages")
    data = pp.read_series(raw_directory / "vaccinium_temperature.csv", "year", "doy")
    expected = tidy_table.loc[tidy_table["series"] == "1990-1", "temp"]
    np.testing.assert_allclose(data["temperature"].sel(series="1990")[: len(expected)], expected)
    assert set(read_table(raw_directory / "vaccinium_obs.csv")["phenophase"]) == {371, 501}
