"""Estimate sugar content on every day, forecast it, and plot both.

Give the path of a table with the columns series, time, brix, irrigation and vpd to use it instead of simulated
data, and after it the names of its sensor columns.
"""

import sys

import plantppl as pp

data = pp.read_series(sys.argv[1]) if len(sys.argv) > 1 else pp.simulate.greenhouse(beds=6, trusses=1)
sensors = sys.argv[2:] if len(sys.argv) > 1 else ["stem"]
model = pp.StateSpace("brix", sensors, drivers=["irrigation", "vpd"])
print(pp.cross_validate(model, data, folds=3).round(3))

usual = {name: float(data[name].median()) for name in ("irrigation", "vpd")}
forecast = model.fit(data).forecast(data, usual, steps=14)
pp.plots.series(forecast, data).savefig("brix.png")
