"""State-space models that estimate a sparsely measured target from dense sensors and drivers."""

from plantppl.models.state_space.estimator import StateSpace

__all__ = ["StateSpace"]
