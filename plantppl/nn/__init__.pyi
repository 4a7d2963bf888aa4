from .development import degrees_above as degrees_above
from .development import expolinear_growth as expolinear_growth
from .development import gompertz_growth as gompertz_growth
from .development import green_up_and_down as green_up_and_down
from .development import logistic_growth as logistic_growth
from .development import soft_start as soft_start
from .development import temperature_response as temperature_response
from .development import thermal_time as thermal_time
