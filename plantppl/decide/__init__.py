"""Decisions from a fitted model: scenarios, contrasts, schedules, and where to measure next."""
