"""Column dtypes are inferred from the first rows, which must not affect how later rows are read."""

import pandas as pd
import pytest

from plantppl.errors import InputError
from plantppl.io.tables.reader import read_table

FIRST_ROWS = (
    "bed,time,count,note\n" + "".join(f"b{n % 2},2024-03-01 00:{n:02},{n},ok\n" for n in range(60)) * 20
)


@pytest.fixture
def read_with_row(tmp_path):
    def read_with_row(row):
        (tmp_path / "a.csv").write_text(f"{FIRST_ROWS}{row}\n")
        return read_table(tmp_path / "a.csv", text="bed", dates="time")

    return read_with_row


def test_read_table_matches_pandas(read_with_row, tmp_path):
    table = read_with_row("b2,2024-03-02 10:00,0.5,new")
    expected = pd.read_csv(tmp_path / "a.csv", parse_dates=["time"])
    pd.testing.assert_frame_equal(table, expected, check_dtype=False)


@pytest.mark.parametrize(
    ("row", "column", "expected"),
    [
        ("007,2024-03-02 10:00,7.5,1", "bed", "007"),
        ("b1,2024-03-02 10:00", "time", pd.Timestamp("2024-03-02 10:00")),
        ("b1,2024-03-02 10:00:00.250000,NA,", "time", pd.Timestamp("2024-03-02 10:00:00.25")),
        ('b1,2024-03-02 10:00,"7,5",ok', "count", 7.5),
        ('b1,2024-03-02 10:00,1,"two\nlines"', "note", "two lines"),
        ('b1,2024-03-02 10:00,1,5" pot', "note", '5" pot'),
        (",,,", "count", 59),
        ("bed,time,count,note", "count", 59),
    ],
)
def test_irregular_row_after_sample_is_read(read_with_row, row, column, expected):
    assert read_with_row(row)[column].iloc[-1] == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b1,2024-03-02 10:00,True,ok", "'True' is not a number"),
        ("b1,2024-02-30 10:00,1,ok", "is not a date"),
        ("b1,2024-03-02 10,1,ok", "is not a date"),
        ('b1,2024-03-02 10:00,1,"open', "opens a quote"),
        ("b1,2024-03-02 10:00,1,ok,too many", "more cells"),
    ],
)
def test_invalid_row_after_sample_is_reported(read_with_row, row, message):
    with pytest.raises(InputError, match=f"row 1202.*{message}"):
        read_with_row(row)
