"""The structured model with a discrete stage."""
