"""Chain two models: plant cover from photographs feeds a model of growth, with its uncertainty.

The second model estimates the cover at the times at which a plant has no photograph. Give the path of a table with the
columns image, series, time and plant_fraction to use it instead of simulated data.
"""

import sys

import numpy as np
import pandas as pd

import plantppl as pp

frames = pp.read_frames(sys.argv[1]) if len(sys.argv) > 1 else pp.simulate.rosette(days=12, size=24)
is_missing = np.random.default_rng(0).random(frames.sizes["frame"]) < 0.25
photographs = frames.isel(frame=~is_missing)

# Masks from the measured cover of every third photograph, then each photograph's cover with its error.
segmentation = pp.Segmentation(
    ["soil", "plant"], {"plant_fraction": pp.measures.Fraction("plant")}, independent=True
)
segmentation.fit(photographs.isel(frame=slice(None, None, 3)), steps=150)
samples = segmentation.draws(photographs.drop_vars("plant_fraction"))["plant_fraction"]
table = pd.DataFrame({name: frames[name] for name in ("series", "time", "plant_fraction")})
table.loc[~is_missing, "cover"] = samples.mean("draw").values
table.loc[~is_missing, "cover_sd"] = samples.std("draw").values

# A cover with a larger sd gets less weight.
series = pp.read_series(table)
growth = pp.StateSpace("cover", likelihood="positive", errors={"cover": "cover_sd"}).fit(series)
estimates = pp.to_table(growth.predict(series, smooth=True)[["cover", "cover_lower", "cover_upper"]])

comparison = estimates.merge(table.loc[is_missing, ["series", "time", "plant_fraction"]])
is_covered = comparison["plant_fraction"].between(comparison["cover_lower"], comparison["cover_upper"])
print(comparison.head(10).round(3).to_string(index=False))
print(
    f"Mean error without a photograph: {(comparison['cover'] - comparison['plant_fraction']).abs().mean():.3f}"
)
print(f"The 90% interval holds {is_covered.sum()} of {len(is_covered)} measurements.")
