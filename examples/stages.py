"""Fit growth stages, then forecast a season from its first part.

Pass the path of a table with the columns series, time, stage and temp to use it instead of simulated data.
"""

import sys

import plantppl as pp

data = pp.read_series(sys.argv[1]) if len(sys.argv) > 1 else pp.simulate.field(years=5, plots=2)
model = pp.GrowthStages("stage", temperature="temp").fit(data.isel(series=slice(2, None)))

observed_step_count = data.sizes["step"] * 2 // 5
partial_season = data.isel(series=slice(2), step=slice(observed_step_count))
forecast = model.predict(partial_season, horizon=observed_step_count * 1.3)
print(pp.to_table(forecast[["onset", "onset_lower", "onset_upper", "reached"]]).to_string(index=False))

pp.plots.stage_probabilities(forecast, partial_season, model).savefig("stage-probabilities.png")
pp.plots.onsets(forecast).savefig("onsets.png")
