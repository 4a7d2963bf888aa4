"""Resolve input paths to local files, and report read failures as `InputError`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plantppl.errors import InputError

_input_identities: set[tuple[int, ...]] = set()


def resolve_local_file(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path of a regular file, which no library can mistake for a URL.

    The file is recorded as an input, so that it cannot be overwritten by an output.
    """
    if not os.path.isfile(path):
        hint = "Only local files are read" if "://" in str(path) else "Check the path"
        raise InputError(f"{path}: no such file. {hint}.")
    _input_identities.add(_get_file_identity(path))
    return Path(path).absolute()


def is_input_file(path: Path) -> bool:
    """Return whether a reader has opened this file under any name, including through a manifest."""
    return _get_file_identity(path) in _input_identities


def _get_file_identity(path: str | os.PathLike[str]) -> tuple[int, ...]:
    # The inode of a deleted file is reused, so the modification time and size are part of the identity.
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size


@contextmanager
def translate_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Raise any decoder exception as an `InputError` that names `path` and `format_name`."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as {format_name} ({error}). Copy or export it again."
        ) from error


def read_signature(path: Path) -> bytes:
    """Return the first 8 bytes of a file, which identify its format."""
    with translate_read_errors(path, "a file"), path.open("rb") as file:
        return file.read(8)
