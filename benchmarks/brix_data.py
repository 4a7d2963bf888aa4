"""The two public tomato data sets, each with a `StateSpace` model of its columns."""

from common import get_data_directory

import plantppl as pp


def load_arizona_task(**settings):
    """Return an unfitted model with `settings`, and the Arizona data."""
    data = pp.read_series(get_data_directory("series/tomato-arizona") / "tidy.csv")
    drivers = ["temp", "par", "vpd", "feed_ec", "irrigation", "cultivar"]
    return pp.StateSpace("brix", ["drain_ec", "uptake", "stem_length"], drivers, **settings), data


def load_wageningen_task(**settings):
    """Return an unfitted model with `settings`, and the Wageningen data."""
    data = pp.read_series(get_data_directory("series/tomato-wageningen") / "tidy.csv")
    sensors = ["slab_ec", "slab_water", "slab_temp", "stem_thickness"]
    drivers = ["temp_out", "par_out", "irrigation", "lamp_energy", "co2_dosed", "heating"]
    return pp.StateSpace("brix", sensors, drivers, **settings), data
