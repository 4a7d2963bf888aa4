"""The semi-supervised deep state-space model, as published."""
