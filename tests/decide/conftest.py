import numpy as np
import pytest

import plantppl as pp


@pytest.fixture(scope="package")
def season():
    data = pp.simulate.greenhouse(beds=8, trusses=2, days=60)
    mean = data["irrigation"].mean("step")
    return data.assign(treatment=("series", np.where(mean < mean.median(), "dry", "wet").astype(object)))


@pytest.fixture(scope="package")
def model(season):
    return pp.StateSpace("brix", "stem", ["irrigation", "vpd", "radiation", "truss"]).fit(season, steps=100)


@pytest.fixture(scope="package")
def so_far(season):
    return season.isel(series=slice(4), step=slice(40))


@pytest.fixture(scope="package")
def weather(season):
    return pp.by_date(season[["vpd", "radiation"]]).isel(series=0, drop=True)


@pytest.fixture(scope="package")
def goal(weather):
    """Twelve days ahead of `so_far`."""
    return {"date": "2017-10-18", "at_least": 7.3, "cost": -0.02, "drivers": weather}
