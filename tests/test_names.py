import pytest

from plantppl.errors import InputError
from plantppl.names import find_name, resolve_name


def test_name_lookup_prefers_exact_match():
    assert find_name(" air  TEMP", ["Air temp"]) == "Air temp" and find_name("t", ["T", "t"]) == "t"
    with pytest.raises(InputError, match="could mean"):
        find_name("ec", ["EC", "Ec"])
    with pytest.raises(InputError, match="Did you mean 'brix'"):
        resolve_name("brx", ["brix", "temp"])
