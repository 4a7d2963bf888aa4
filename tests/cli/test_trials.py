import numpy as np
import pandas as pd
import xarray as xr

import plantppl as pp


def test_trial_command_matches_python(cli, tmp_path):
    table, model_file = tmp_path / "trial.csv", tmp_path / "model.nc"
    pp.to_table(pp.simulate.trial(genotypes=6, days=3)).to_csv(table, index=False)
    design = ["--effects", "genotype:treatment,block", "--position", "row,column"]
    exit_code, output = cli(
        "fit", "state-space", table, "--target", "biomass", *design, "--steps", 2, "-o", model_file
    )
    assert exit_code == 0 and "6 levels" in output, output

    command = ["trial", model_file, table, "--treatment", "treatment", "--top", 2]
    exit_code, output = cli(*command, "-o", tmp_path / "means.csv", "--plots", tmp_path / "plots")
    assert exit_code == 0 and "P(top 2)" in output and "Heritability" in output, output
    assert len(list((tmp_path / "plots").glob("*.png"))) == 3
    expected = pp.summarize_trial(pp.load(model_file), pp.read_series(table), treatment="treatment", top=2)
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "means.csv")["genotype_mean"],
        expected["genotype_mean"].values.ravel(),
        rtol=1e-5,
    )
    assert cli(*command, "-o", tmp_path / "summary.nc")[0] == 0
    np.testing.assert_allclose(xr.load_dataset(tmp_path / "summary.nc")["variance"], expected["variance"])
