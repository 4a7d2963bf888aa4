import re
from pathlib import Path

import pytest

import plantppl as pp

PAGES = "".join(page.read_text() for page in (Path(__file__).parents[1] / "docs" / "api").glob("*.md"))


@pytest.mark.parametrize("package", ["", "distributions", "evaluate", "nn", "plots", "simulate"])
def test_every_public_name_has_an_entry(package):
    entries = {part for path in re.findall(r"^::: (\S+)", PAGES, re.MULTILINE) for part in path.split(".")}
    assert not set(getattr(pp, package, pp).__all__) - entries
