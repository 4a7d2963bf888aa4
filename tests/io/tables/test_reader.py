import datetime
import gzip
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plantppl.errors import InputError
from plantppl.io.tables.reader import read_table

ROWS = [
    ["bed", "date", "brix", "stage"],
    ["007", "2024-03-12", "7.5", "Blüte"],
    ["NA", "2024-03-13", "-1.25", "leaf"],
    ["NA", "2024-03-14", "", "leaf"],
]
EXPECTED = pd.DataFrame(
    {
        "bed": ["007", "NA", "NA"],
        "date": pd.date_range("2024-03-12", periods=3, unit="ns"),
        "brix": [7.5, -1.25, np.nan],
        "stage": ["Blüte", "leaf", "leaf"],
    }
)


def to_csv(rows=ROWS, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **{"text": ["bed"], "dates": ["date"]} | options)

    return read_content


VARIANTS = {
    "plain": to_csv(),
    "semicolons": to_csv(separator=";").replace(".", ","),
    "spaces": to_csv(separator="  ").replace("14    ", "14  NA  "),
    "tabs": to_csv(separator="\t"),
    "comma and tab": to_csv(separator=",\t"),
    "padded": to_csv(separator=" , "),
    "quoted": to_csv([[f'"{cell}"' for cell in row] for row in ROWS]),
    "quoted decimal commas": to_csv([[f'"{cell}"'.replace(".", ",") for cell in row] for row in ROWS]),
    "crlf": to_csv(end="\r\n"),
    "cr": to_csv(end="\r"),
    "no last line end": to_csv().strip(),
    "byte order mark": to_csv().encode("utf-8-sig"),
    "utf-16": to_csv(separator="\t").encode("utf-16"),
    "windows-1252": to_csv().encode("cp1252"),
    "gzip": gzip.compress(to_csv().encode()),
    "title": "Trial 4, east house\nDate:,2024-04-01\n\n" + to_csv(),
    "separator line": "sep=;\n" + to_csv(separator=";"),
    "group names": to_csv([["where", "", "fruit", ""], *ROWS]),
    "units": to_csv([ROWS[0], ["", "yyyy-mm-dd", "°Bx", "-"], *ROWS[1:]]),
    "logger header": "TOA5,east,CR1000,1234,Std.32,CPU:a.CR1,55,Daily\n"
    + to_csv([ROWS[0], ["", "TS", "degBx", ""], ["", "", "Avg", "Smp"], *ROWS[1:]]),
    "empty rows and columns": to_csv([["", *row, "", ""] for row in ROWS], end="\n,,,,,,\n  \n"),
    "repeated header": to_csv([*ROWS[:2], ROWS[0], *ROWS[2:]]),
    "typographic minus": to_csv().replace("-1.25", "−1.25"),
    "decomposed accents": to_csv().replace("ü", "u\u0308"),
    "unit in each cell": to_csv().replace("7.5", "7.5 %").replace("1.25", "1.25 %"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_format_variants_give_same_table(read_content, variant):
    pd.testing.assert_frame_equal(read_content(VARIANTS[variant]), EXPECTED)


@pytest.mark.parametrize(
    "code", ["NA", "NaN", "NAN", "-", "#N/A", "#DIV/0!", "null", "-9999", "-6999.0", "-999"]
)
def test_missing_value_codes_become_nan(read_content, code):
    pd.testing.assert_frame_equal(read_content(to_csv().replace(",,", f",{code},")), EXPECTED)


def test_ambiguous_sentinels_are_kept_near_other_values(read_content):
    table = read_content("potential,lux,temp\n-850,12000,21\n-999,9999,9999\n-1200,8000,-99.9\n")
    np.testing.assert_equal(
        table.to_numpy(), [[-850, 12000, 21], [-999, 9999, np.nan], [-1200, 8000, np.nan]]
    )


def test_user_missing_codes_apply_globally_or_per_column(read_content):
    content = "a,b\n0,0\nlost,2\n3,4\n"
    assert read_content(content, missing=["lost", 0]).isna().sum().tolist() == [2, 1]
    assert read_content(content, missing=["lost", {"B": "0"}]).isna().sum().tolist() == [1, 1]


def test_labels_resembling_missing_values_are_kept(read_content):
    table = read_content("nitrogen,spray,ok\n+,None,true\n-,copper,false\n")
    assert table.to_numpy().tolist() == [["+", "None", "true"], ["-", "copper", "false"]]


def test_labels_use_most_frequent_spelling(read_content):
    table = read_content("stage,gene\nLEAF,AA\nleaf,Aa\nleaf,aabb\nLeaf.,AABB\n")
    assert set(table["stage"]) == {"leaf"} and table["gene"].nunique() == 4
    table = read_content("stage,gene\ngreen fruit,Rr Yy\ngreen Fruit,rr yy\ngreen  fruit ,RR yy\n")
    assert set(table["stage"]) == {"green fruit"} and table["gene"].nunique() == 3


@pytest.mark.parametrize("row", [1, 5000])
def test_non_numeric_cell_error_names_row(read_content, row):
    cells = ["1.5"] * 6000
    cells[row] = "broken"
    with pytest.raises(InputError, match=rf"table.csv, row {row + 3}, column 'x': 'broken'.*missing="):
        read_content("title\nx,y\n" + "".join(f"{cell},2\n" for cell in cells))


def test_frequent_word_does_not_make_column_categorical(read_content):
    with pytest.raises(InputError, match="'n.d.' is not a number"):
        read_content("x,y\n7.5,1\n" + "n.d.,2\n" * 5)


def test_categorical_option_reads_numbers_as_labels(read_content):
    assert read_content("dose,y\n0,1\n50,2\ncontrol,3\n", categorical="dose")["dose"].tolist() == [
        "0",
        "50",
        "control",
    ]


def test_ambiguous_decimal_mark_is_rejected_without_evidence(read_content):
    with pytest.raises(InputError, match="row 2.*1.234 or 1234.*decimal="):
        read_content("a;b\n1,234;1\n2,500;2\n")
    assert read_content("a;b\n1,234;1\n2,500;2\n", decimal=",")["a"].tolist() == [1.234, 2.5]
    assert read_content("a;b\n1,234;1\n2,500;2\n", decimal=".")["a"].tolist() == [1234, 2500]
    assert read_content("a;b\n1,234;1,5\n2,500;2\n")["a"].tolist() == [1.234, 2.5]
    assert read_content("a;b\n1.234,5;1\n1 000;2\n")["a"].tolist() == [1234.5, 1000]
    with pytest.raises(InputError, match="decimal="):
        read_content("a;b\n1.234;1,5\n2.500;2\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n3,4,5\n", "row 3 has more cells"),
        ("a,b\n" + "1,2\n" * 500 + "3,4,5\n", "row 502 has more cells"),
        ("a,b,\n1,2,\n3,4,5\n", "row 3 has more cells"),
        ('a,b,c\nx,1,2\n"y,3,4\nz,5,6\n', "row 3 opens a quote"),
        ('a,b,c\nx,1,2\n"y,3,4\nz",5,6\nw,7,8\n', "row 3 opens a quote"),
        ("a,b,c\n1,2,3\n4,5,6\n1,1,1\n7,8", "row 5 is truncated"),
        ("a,b\n1,2\0\0\n", "row 2 has NUL"),
        ("kind,500,510\na,1,2\nb,3,4\nTotal,4,6\n", "row 4.*'Total'"),
        ("a,a,b\n1,2,3\n", "2 columns named 'a'"),
        ("a,b\n(1.5),1\n(2.5),1\n", "not a number"),
        (gzip.compress(b"a,b\n1,2\n" * 50, mtime=0)[:-12], "cannot be read"),
        (b"PK\x03\x04 not a workbook", "cannot be read"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_malformed_table_error_names_location(read_content, content, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read_content(content)


def test_numeric_header_is_detected(read_content):
    table = read_content("Leaf scans\n,kind,5.0e+02,510,520\n0,a,0.1,0.2,0.3\n1,b,0.2,0.3,0.4\n")
    assert list(table) == ["column_1", "kind", "500", "510", "520"] and len(table) == 2


def test_manifest_keeps_first_row(read_content):
    assert len(read_content("image\nmy leaf.jpg\nb.jpg\n", text=["image"])) == 2
    with pytest.raises(InputError, match="row 2.*'oops'"):
        read_content("image,area\na.jpg,oops\nb.jpg,2\nc.jpg,3\n")


def test_encoding_option_decodes_cp932(read_content):
    assert read_content("bed,x\n温室,1\n".encode("cp932"), encoding="cp932")["bed"][0] == "温室"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["°C", "µmol", "rosé", "€"])
def test_encoding_is_detected_or_specified(read_content, name, encoding):
    content = f"bed,x\n{name},1\n".encode(encoding)
    assert read_content(content)["bed"][0] == name
    assert read_content(content, encoding=encoding)["bed"][0] == name


@pytest.mark.parametrize("encoding", ["utf-8", "no-such-codec"])
def test_wrong_encoding_is_rejected(read_content, encoding):
    with pytest.raises(InputError, match=f"table.csv cannot be read.*{encoding}"):
        read_content("bed,x\nrosé,1\n".encode("cp1252"), encoding=encoding)


def test_url_is_rejected(tmp_path):
    (tmp_path / "table.csv").write_text(to_csv())
    with pytest.raises(InputError, match="Only local files"):
        read_table((tmp_path / "table.csv").as_uri())  # pandas would open it


def test_read_xlsx(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the trial"])
    sheet = workbook.create_sheet("Fruit")
    for row in (["Harvest"], [], ROWS[0]):
        sheet.append(row)
    sheet.append(["007", datetime.datetime(2024, 3, 12), 7.5, "Blüte"])
    sheet.append(["NA", datetime.date(2024, 3, 13), "-1.25", "leaf"])
    sheet.append([None, datetime.datetime(2024, 3, 13, 23, 59, 59, 998000), "#N/A", "leaf"])
    sheet.merge_cells("A5:A6")
    workbook.save(path := tmp_path / "trial.xlsx")
    pd.testing.assert_frame_equal(read_table(path, text=["bed"], dates=["date"]), EXPECTED)
    workbook.copy_worksheet(sheet).title = "2025"
    workbook.save(path)
    with pytest.raises(InputError, match="'Fruit', '2025'.*sheet="):
        read_table(path, text=["bed"], dates=["date"])
    for sheet_option in ("fruit", 1, "2025", 2025):
        pd.testing.assert_frame_equal(
            read_table(path, text=["bed"], dates=["date"], sheet=sheet_option), EXPECTED
        )


def test_read_xls():
    table = read_table(Path(__file__).with_name("trial.xls"), text=["bed"], dates=["date"])
    pd.testing.assert_frame_equal(table, EXPECTED)


def write_ods(path, rows):
    namespaces = " ".join(
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="a">{rows}</table:table></office:spreadsheet></office:body>'
            "</office:document-content>",
        )


def test_read_ods(tmp_path):
    cell = '<table:table-cell office:value-type="string" office:string-value="{}"/>'
    rows = "".join(f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in ROWS)
    write_ods(tmp_path / "a.ods", rows)
    pd.testing.assert_frame_equal(read_table(tmp_path / "a.ods", text=["bed"], dates=["date"]), EXPECTED)


def test_oversized_tables_are_rejected_under_memory_limit(tmp_path):
    (tmp_path / "packed.gz").write_bytes(gzip.compress(b"1" * 2**24, 1) * 125)
    (tmp_path / "sparse.csv").write_text(",".join(f"c{i}" for i in range(10_000)) + "\n" * 100_000 + "1")
    (tmp_path / "long.csv").write_text("series,time,x\n" + "".join(f"{i},0,1\n{i},1,1\n" for i in range(50)))
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD1048576"] = "time", 1
    workbook.save(tmp_path / "far.xlsx")
    write_ods(
        tmp_path / "repeats.ods",
        '<table:table-row table:number-rows-repeated="1000000"><table:table-cell '
        'table:number-columns-repeated="90" office:value-type="float" office:value="1"/></table:table-row>',
    )
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " ")
        archive.filelist[0].file_size = 2_000_000_000  # the size that the ZIP directory declares
    script = """if True:
        import resource, sys, plantppl as pp
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        resource.setrlimit(resource.RLIMIT_AS, (1_500_000_000,) * 2)
        for path in sys.argv[1:]:
            try:
                pp.read_series(path, end=10**7)
            except pp.InputError as error:
                print(error)
    """
    paths = sorted(tmp_path.iterdir())
    process = subprocess.run(
        [sys.executable, "-c", script, *paths], capture_output=True, text=True, timeout=120
    )
    assert ["limit" in line for line in process.stdout.splitlines()] == [True] * len(paths), process


def test_input_dataframe_is_not_modified():
    frame = pd.DataFrame({"bed": [1.0, 2.0], "x": pd.array([-9999, 3], "Int64"), "y": ["1.5", 2]})
    original = frame.copy()
    table = read_table(frame, text=["bed"])
    assert table.fillna(0).to_numpy().tolist() == [["1", 0, 1.5], ["2", 3, 2]]
    pd.testing.assert_frame_equal(frame, original)


@given(
    numbers=st.lists(st.floats(-90, 900) | st.just(np.nan), min_size=1, max_size=20),
    name=st.text(st.characters(codec="cp1252", categories=["L", "Nd", "Po"]), min_size=1, max_size=8),
    marks=st.sampled_from([",.", ";,", ";.", "\t,", "\t.", "|."]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    end=st.sampled_from(["\n", "\r\n"]),
)
def test_to_csv_round_trip(tmp_path_factory, numbers, name, marks, encoding, end):
    frame = pd.DataFrame({"bed": name, "x": numbers, "y": 0.5})
    path = tmp_path_factory.mktemp("table") / "a.csv"
    frame.to_csv(path, sep=marks[0], decimal=marks[1], encoding=encoding, lineterminator=end, index=False)
    pd.testing.assert_frame_equal(read_table(path, text=["bed"]), frame, check_dtype=False, rtol=1e-12)
