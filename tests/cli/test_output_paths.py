"""Commands check `--output` before reading data, and never overwrite an input or a model."""

import pytest

import plantppl as pp
from plantppl.cli.options import write_result


@pytest.fixture(scope="module")
def saved_model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.nc"
    pp.StateSpace("brix", "stem").fit(pp.simulate.greenhouse(beds=2, days=20), steps=2).save(path)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".nc"])
@pytest.mark.parametrize("command", ["fit", "predict"])
def test_expanded_glob_does_not_replace_data_file(cli, saved_model_path, tmp_path, command, suffix):
    """A shell expands `-o beds_*.csv` to an output and an input."""
    paths = [tmp_path / f"beds_{name}{suffix}" for name in "ab"]
    for seed, path in enumerate(paths):
        write_result(pp.simulate.greenhouse(beds=2, days=20, seed=seed), path, pp.to_table)
    expected = paths[0].read_bytes()
    arguments = ["state-space", "--target", "brix", "--steps", 2] if command == "fit" else [saved_model_path]
    exit_code, output = cli(command, *arguments, "-o", *paths)
    assert exit_code == 2 and paths[0].name in output
    assert paths[0].read_bytes() == expected


@pytest.mark.parametrize("suffix", [".csv", ".nc"])
def test_result_replaces_earlier_result_but_not_model(cli, saved_model_path, tmp_path, suffix):
    table_path, model_path = tmp_path / "beds.csv", tmp_path / "other.nc"
    pp.to_table(pp.simulate.greenhouse(beds=2, days=20)).to_csv(table_path, index=False)
    model_path.write_bytes(saved_model_path.read_bytes())
    assert [
        cli("predict", saved_model_path, table_path, "-o", tmp_path / f"out{suffix}")[0] for _ in range(2)
    ] == [0, 0]
    assert cli("predict", saved_model_path, table_path, "-o", model_path)[0] == 2
    assert model_path.read_bytes() == saved_model_path.read_bytes()


def test_output_never_replaces_input(cli, saved_model_path, tmp_path):
    table_path = tmp_path / "beds.csv"
    pp.to_table(pp.simulate.greenhouse(beds=2, days=20)).to_csv(table_path, index=False)
    (tmp_path / "link.csv").symlink_to(table_path)
    expected = table_path.read_bytes(), saved_model_path.read_bytes()
    for output_path in (table_path, tmp_path / "link.csv", saved_model_path):
        exit_code, output = cli("predict", saved_model_path, table_path, "-o", output_path)
        assert exit_code == 2 and "also an input" in output
    assert (table_path.read_bytes(), saved_model_path.read_bytes()) == expected


def test_output_never_replaces_file_listed_in_manifest(cli, tmp_path):
    cube = pp.simulate.leaves(leaves=1, days=[9], size=(16, 24), bands=20)[0]
    cube.to_dataset(name="reflectance").to_netcdf(tmp_path / "cube.nc")
    (tmp_path / "cubes.csv").write_text("cube,day\ncube.nc,9\n")
    exit_code, output = cli("fit", "topics", tmp_path / "cubes.csv", "-o", tmp_path / "cube.nc")
    assert exit_code == 2 and "also an input" in output


def test_unwritable_output_is_rejected_before_data_is_read(cli, tmp_path):
    exit_code, output = cli(
        "fit", "state-space", "absent.csv", "--target", "brix", "-o", tmp_path / "no" / "model.nc"
    )
    assert exit_code == 2 and "Cannot write" in output
