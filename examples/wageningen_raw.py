"""Join the raw files of the Autonomous Greenhouse Challenge, 2nd edition (Hemming et al. 2020), by day.

Usage: python examples/wageningen_raw.py RAW_DIRECTORY
"""

import sys
from pathlib import Path

import plantppl as pp

if len(sys.argv) < 2:
    print(__doc__)
    sys.exit()
raw_directory = Path(sys.argv[1])

sources = []
for team_directory in sorted(path.parent for path in raw_directory.glob("*/TomQuality.csv")):
    sources.append(
        pp.Source(team_directory / "TomQuality.csv", name=team_directory.name, columns={"TSS": "brix"})
    )
    sources.append(pp.Source(team_directory / "GrodanSens.csv.gz", name=team_directory.name))
weather = pp.read_series(raw_directory / "Weather/Weather.csv.gz", time="%time")  # five-minute steps
weather["vpd_out"] = pp.derived.vpd(weather.Tout, weather.Rhout)
weather["radiation_out"] = weather.Iglob * 0.0864  # W/m2 as MJ/m2/day
weather["par_out"] = weather.PARout * 0.0864  # micromol/m2/s as mol/m2/day
weather = weather.rename(Tout="temp_out")[["temp_out", "radiation_out", "par_out", "vpd_out"]]

data = pp.read_series([*sources, pp.Source(weather, where={})], time="%time", step="1D", end="2020-05-29")
for name, sensor in {"slab_ec": "EC", "slab_water": "WC", "slab_temp": "t"}.items():
    data[name] = data[[f"{sensor}_slab1", f"{sensor}_slab2"]].to_dataarray().mean("variable")
table = pp.to_table(data[["brix", "slab_ec", "slab_water", "slab_temp", *weather.data_vars]])
table.to_csv("wageningen.csv", index=False)
print(table.describe().T)
