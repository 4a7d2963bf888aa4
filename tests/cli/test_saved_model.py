import pandas as pd
import pytest

import plantppl as pp

COMMANDS = {
    "predict": ("-o out.csv", "--start"),
    "report": ("--no-validate -o out.html", "--start"),
    "contrast": ("--by bed -o out.csv", "--start"),
    "plan": (
        "--driver irrigation --start 2018-09-20 --date 2018-09-25 --at-least 6 -o out.csv",
        "--series-start",
    ),
    "measure-next": ("--count 2 --start 2018-09-20 --end 2018-09-25 -o out.csv", "--series-start"),
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A model that was read with a date as its start, and the next year's data under other column names."""
    data_directory, data = (
        tmp_path_factory.mktemp("saved"),
        pp.simulate.greenhouse(beds=2, trusses=1, days=30),
    )
    model = pp.StateSpace("brix", "stem", "irrigation").fit(data, steps=5)
    model.reading = {"series": "series", "time": "time", "start": "2017-08-28"}
    model.save(data_directory / "model.nc")
    rows = pp.to_table(data).drop(columns="series")
    rows.assign(time=rows["time"] + pd.Timedelta(days=365)).to_csv(data_directory / "later.csv", index=False)
    return data_directory


@pytest.mark.parametrize("command", COMMANDS)
def test_stale_start_date_is_rejected_with_working_advice(
    command, cli, data_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    options, flag = COMMANDS[command]
    arguments = (
        command,
        data_directory / "model.nc",
        data_directory / "later.csv",
        *options.split(),
        "--series",
        "bed,truss",
    )
    exit_code, output = cli(*arguments)
    assert exit_code == 2 and f"Give its own {flag}." in output and not list(tmp_path.iterdir())
    exit_code, output = cli(*arguments, flag, "2018-08-28")
    assert exit_code == 0, output
    if command != "report":
        first = "2018-09-2" if flag == "--series-start" else "2018-08-28"
        assert pd.read_csv("out.csv")["time"].min().startswith(first)


def test_series_start_and_end_options_bound_the_prediction(cli, data_directory, tmp_path):
    bounds = "--series-start", "2018-08-30", "--series-end", "2018-09-02"
    files = data_directory / "model.nc", data_directory / "later.csv", "-o", tmp_path / "out.csv"
    assert cli("predict", *files, "--series", "bed", *bounds)[0] == 0
    assert pd.read_csv(files[-1])["time"].iloc[[0, -1]].tolist() == list(bounds[1::2])


def test_reader_option_of_other_family_is_rejected(cli, data_directory):
    exit_code, output = cli(
        "measure-next", data_directory / "model.nc", data_directory / "later.csv", "--white", "white.hdr"
    )
    assert exit_code == 2 and "--white does not apply to a state-space model" in output
