"""Infer series names and labels from file paths, such as `logger_bed_1.csv`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from plantppl.io.series.sources import Source
from plantppl.io.tables.cells import to_text
from plantppl.names import normalize_name


def get_path_parts(source: Source) -> list[str]:
    """Return a source's directory names, file stem and sheet, if any. In-memory data has no parts."""
    if not isinstance(source.path, str | os.PathLike):
        return []
    path = Path(os.path.abspath(source.path))
    stem = Path(re.sub(r"\.gz$", "", path.name, flags=re.I)).stem
    sheet = [] if source.sheet is None else [str(source.sheet)]
    return [*path.parts[:-1], stem, *sheet]


def derive_unique_names(paths: list[list[str]]) -> list[str] | None:
    """Name each path by the last part that distinguishes all of them, without the common prefix and suffix.

    `logger_bed_1.csv` and `logger_bed_2.csv` give `bed_1` and `bed_2`. Return None if no part is unique.
    """
    for depth in range(1, min(map(len, paths)) + 1):
        token_lists = [re.split(r"([\W_]+)", path[-depth]) for path in paths]
        if len(set(map(tuple, token_lists))) == len(paths):
            prefix_length = len(os.path.commonprefix(token_lists))
            suffix_length = len(
                os.path.commonprefix([tokens[prefix_length:][::-1] for tokens in token_lists])
            )
            token_lists = [tokens[: len(tokens) - suffix_length] for tokens in token_lists]
            names = ["".join(tokens[prefix_length:]) for tokens in token_lists]
            if any(len(name) < 2 or name.isdigit() for name in names):
                prefix_length = max(prefix_length - 2, 0)  # include the preceding word and separator
            return [to_text("".join(tokens[prefix_length:])) for tokens in token_lists]
    return None


def find_label_in_text(text: str, labels: Iterable[str]) -> str | None:
    """Return the longest of `labels` that occurs in `text`, or None if none does or the match is ambiguous."""
    normalized_text = _normalize_tokens(text)
    matches = [label for label in labels if _normalize_tokens(label) in normalized_text]
    if not matches:
        return None
    matches.sort(key=lambda label: -len(_normalize_tokens(label)))
    longest, *others = map(_normalize_tokens, matches)
    is_ambiguous = any(other == longest or other not in longest for other in others)
    return None if is_ambiguous else matches[0]


def _normalize_tokens(text: str) -> str:
    """Normalize `text` so that `bed01`, `Bed_1` and `bed 1` are equal, and not a substring of `bed 10`."""
    tokens = re.findall(r"\d+|[^\W\d_]+", normalize_name(text))
    return f" {' '.join(token.lstrip('0') or '0' for token in tokens)} "
