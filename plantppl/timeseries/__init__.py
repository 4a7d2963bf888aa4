"""The (series, step) grid, its time axis, and derived inputs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["derived"])
