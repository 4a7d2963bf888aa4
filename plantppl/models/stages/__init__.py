"""Growth stages from ratings, weather and sensors."""

from plantppl.models.stages.estimator import GrowthStages

__all__ = ["GrowthStages"]
