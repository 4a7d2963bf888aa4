"""Optimal control of one driver: the planner and the Gymnasium environment."""
