import datetime
import io
import os
import sys

import openpyxl
import pandas as pd
import pytest

from retroprop.tables.reading import limits
from retroprop.tables.reading.files import read_table

pytestmark = pytest.mark.filterwarnings("ignore:The file is read as")

PLAIN = "kind,size,mass\nAdélie,1.5,3750.5\nGentoo,2.25,4100\n"
TABLE = {"kind": ["Adélie", "Gentoo"], "size": ["1.5", "2.25"], "mass": ["3750.5", "4100"]}


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        *(PLAIN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
        *(PLAIN.replace(",", separator) for separator in (";", "\t", "|", ", ", " ,")),
        *(PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n", "\n  \n", "\n,,\n")),
        "kind;size;mass\nAdélie;1,5;3.750,5\nGentoo;2,25;4.100\n",
        "kind;size;mass\nAdélie;1,5;3\u00a0750,5\nGentoo;2,25;4\u00a0100\n",
        'kind,size,mass\nAdélie,1.5,"3,750.5"\nGentoo,2.25,"4,100"\n',
        "sep=;\n" + PLAIN.replace(",", ";"),
        "Penguins\n\n" + PLAIN,
        "Penguins,,\n,,\n" + PLAIN,
        "Penguins, by kind, 2024\n" + PLAIN.replace(",", ";"),
        "```csv\n" + PLAIN + "```\n",
    ],
)
def test_ordinary_variants_read_alike(read, content):
    assert read(content) == TABLE


@pytest.mark.parametrize("label", ["Maë Gübä-Saçnînü", "Größe", "€5 bin", "crème brûlée", "São João"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_few_accents_in_much_ascii(read, label, encoding):
    content = "kind,x\n" + "plain,1.5\n" * 30_000 + f"{label},2\n"
    assert read(content.encode(encoding))["kind"][-1] == label


def test_an_assumed_code_page_is_named(read):
    with pytest.warns(UserWarning, match="read as Windows-1252.*--encoding"):
        assert read(PLAIN.encode("cp1252")) == TABLE


def test_given_encoding(read):
    assert read("市,x\n東京,1\n".encode("cp932"), encoding="cp932") == {"市": ["東京"], "x": ["1"]}
    for wrong in ("utf-8", "no-such-encoding"):
        with pytest.raises(ValueError, match="--encoding"):
            read(PLAIN.encode("cp1252"), encoding=wrong)


def test_expected_names_find_the_header(read):
    assert read("Exported by,Ann\nRows,2\n" + PLAIN, expected=["KIND"]) == TABLE
    assert read("Bird,Body,Body\n" + PLAIN, expected=["kind"]) == TABLE
    assert read(PLAIN, expected=["Gentoo"]) == TABLE


def test_labels_keep_their_spelling(read):
    assert read("y,x\n007,1\n1.0,2\nTRUE,3\nNone,4\n")["y"] == ["007", "1.0", "TRUE", "None"]


def test_missing_cells_make_a_row_but_blank_lines_do_not(read):
    assert read("a,b\n1,2\n\nNA,NA\n3,\n") == {"a": ["1", "NA", "3"], "b": ["2", "NA", ""]}
    assert read('a\n1\n""\n\n2\n') == {"a": ["1", "", "2"]}


def test_narrow_tables(read):
    assert read("x\n1,5\n2,5\n") == {"x": ["1.5", "2.5"]}
    assert read("x\n1,5\n2\n", expected=["x"]) == {"x": ["1.5", "2"]}
    assert read(",x\n0,5\n1,6\n") == {"Unnamed: 0": ["0", "1"], "x": ["5", "6"]}


def test_index_counts_rows_as_the_file_does(tmp_path):
    (path := tmp_path / "t.csv").write_text("Title\n\na,b\n1,2\n\n3,4\n")
    assert list(read_table(path)[0].index) == [4, 6]


def test_ambiguous_numbers_need_a_decimal_mark(read):
    content = "a;b\n1.234;x\n2.500;y\n"
    with pytest.raises(ValueError, match=r"'a', row 2: '1\.234'.*--decimal"):
        read(content)
    assert read(content, decimal=".")["a"] == ["1.234", "2.500"]
    assert read(content, decimal=",")["a"] == ["1234", "2500"]
    assert read("a;b\n1.234;0,5\n")["a"] == ["1234"]
    assert read("a,b\n1.234,x\n")["a"] == ["1.234"]
    with pytest.raises(ValueError, match="'1,234'"):
        read('a,b\n"1,234",x\n')
    with pytest.raises(ValueError, match=r"'0\.5' contradicts"):
        read("a;b\n0.5;x\n", decimal=",")


@pytest.mark.parametrize("footer", ["Total,3.75,7850.5\n", "\nSource: our survey\n"])
def test_totals_and_notes_are_left_out_with_a_warning(read, footer):
    with pytest.warns(UserWarning, match="left out"):
        assert read(PLAIN + footer) == TABLE


def test_short_rows_are_filled_with_a_warning(read):
    with pytest.warns(UserWarning, match="Row 3 has fewer cells"):
        assert read("a,b,c\n1,2,3\n4,5\n")["c"] == ["3", ""]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("0,1\n5,6\n", "names or data. Give --header or --no-header"),
        ("a b c\n1 2 3\n4 5\n", "Row 3 has 2 cells.*Write NA"),
        ("a,b\n" + "1,2\n" * 200 + "3,4,5\n", "Row 202 has 3 cells"),
        (b"\x1f\x8b cut", "damaged"),
        ("@relation r\n@attribute a real\n", "no @data"),
        ("a,a\n1,2\n", "more than one column 'a'"),
        ("a,b\n1,2\n3,4,5\n", "Row 3 has 3 cells"),
        ('a;b\n1;2\n3;"x\n5;6\n', "Line 3 has an unclosed"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not CSV"),
        (b"PK\x03\x04 cut", "damaged"),
        (b"PAR1\x15 cut", "Parquet file is damaged"),
    ],
)
def test_bad_files_name_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_decimal_commas_between_commas_are_refused(read):
    with pytest.raises(ValueError, match="Row 2 has 4 cells"):
        read("a,b\n1,5,2,5\n3,5,4,5\n", expected=["b"])


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(ValueError, match="Cannot read"):
        read_table(tmp_path)


@pytest.mark.parametrize("limit", ["BYTES", "ROWS", "COLUMNS", "CELLS"])
def test_limits(read, monkeypatch, limit):
    monkeypatch.setattr(limits, f"MAX_{limit}", 1)
    with pytest.raises(ValueError, match=f"more than 1 {limit.lower()}"):
        read(PLAIN)


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PLAIN.encode("utf-16"))))
    assert read_table("-")[0].to_dict("list") == TABLE


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/fd")
def test_pipe_by_name():
    source, sink = os.pipe()
    os.write(sink, PLAIN.encode())
    os.close(sink)
    assert read_table(f"/dev/fd/{source}")[0].to_dict("list") == TABLE
    os.close(source)


def test_workbook_cells_read_as_shown(read):
    header = [None, "y", "x", "on", "day"]
    rows = [["Title"], [], header, [None, "007", 1.234, True, datetime.date(2024, 2, 1)], [None, 7, "2,5", False]]
    table = {"y": ["007", "7"], "x": ["1.234", "2.5"], "on": ["TRUE", "FALSE"], "day": ["2024-02-01", ""]}
    assert read(workbook(data=rows)) == table


def test_choice_of_sheet(read):
    content = workbook(notes=[["Read me"]], empty=[], one=[["a", "b"], [1, 2]], two=[["a", "c"], [3, 4]])
    assert read(content, expected=["c"]) == read(content, sheet="TWO") == {"a": ["3"], "c": ["4"]}
    with pytest.raises(ValueError, match=r"\['one', 'two'\].*--sheet"):
        read(content, expected=["a"])
    with pytest.raises(ValueError, match="no sheet 'three'"):
        read(content, sheet="three")


def test_parquet_keeps_types_and_a_named_index(tmp_path):
    frame = pd.DataFrame({"key": ["a", "b"], "x": [1.5, 2.0], "y": pd.array([1, None])}).set_index("key")
    frame.to_parquet(path := tmp_path / "table")
    assert read_table(path)[0].to_dict("list") == {"key": ["a", "b"], "x": [1.5, 2.0], "y": [1, None]}
