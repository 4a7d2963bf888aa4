"""Kernel caching, including in a read-only installation.

File permissions do not apply to root, so a regular file at its path makes each cache directory unwritable.
"""

import runpy
import sys
from pathlib import Path

import numba
import pytest

from plantppl.ops import backend


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """A function that imports a one-kernel module as a new process would, calls the kernel and returns it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    source = tmp_path / "kernels.py"
    source.write_text("from plantppl.ops.backend import kernel\n@kernel()\ndef halve(x): return x / 2\n")

    def import_and_call():
        halve = runpy.run_path(str(source), run_name=__name__)["halve"]
        assert halve(3.0) == 1.5
        return halve

    return import_and_call


@pytest.mark.skipif(sys.platform == "win32", reason="the user's cache directory cannot be moved")
@pytest.mark.parametrize("cache_directory", ["__pycache__", "home"])
def test_second_import_loads_kernel_from_cache(load_kernel, tmp_path, cache_directory):
    if cache_directory == "home":
        (tmp_path / "__pycache__").touch()
    assert not load_kernel().stats.cache_hits
    assert load_kernel().stats.cache_hits
    assert list((tmp_path / cache_directory).rglob("*.nbc"))


@pytest.mark.skipif(sys.platform == "win32", reason="the user's cache directory cannot be moved")
def test_kernel_runs_and_warns_once_without_writable_cache(load_kernel, tmp_path):
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    backend._warn_no_cache_once.cache_clear()
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR") as warning_records:
        load_kernel(), load_kernel()
    assert len(warning_records) == 1


def test_only_backend_enables_numba_cache():
    sources = Path(backend.__file__).parents[1].rglob("*.py")
    assert [path.name for path in sources if "cache=True" in path.read_text()] == ["backend.py"]
