"""Tables as other programs write them."""

import bz2
import gzip
import io
import lzma
import zipfile
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from retroprop.tables.reading import limits
from retroprop.tables.reading.files import Notation, read_table
from tests.tables.test_reading import PLAIN, TABLE, workbook

pytestmark = pytest.mark.filterwarnings("ignore:Row . (reads like data|gives the table)", "ignore:The header is one")
NUMBERS = {"a": ["0.5", "-1.5"], "b": ["2", "3"], "y": ["7", "8.25"]}


def zipped(**members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("separator", "rows"),
    [
        (",", ["2.04,-1.64,yes", "-2.56,0.06,no"]),
        (",", ["1,2,3", "2,4,6"]),
        (",", ["0,0,0", "0,1,1"]),
        (",", ["0,1", "0.5,1.6"]),
        (",", ["M,0.455,15", "F,0.53,9"]),
        (",", ["vhigh,low,unacc", "vhigh,med,unacc", "low,low,acc"]),
        (", ", ["39, State-gov, <=50K", "50, Private, >50K"]),
        (",", ["?,1.5,a", "2,2.5,b"]),
        (",", ["1,,,", "2,3,4,5"]),
        (",", ["2024-01-31,red", "2024-02-01,blue"]),
        (",", ["03:42,red", "04:42,blue"]),
        (",", ["PX 14237,2.5", *[f"{k},1.5" for k in range(20)], "PX 1,0.5"]),
        (",", ["2019,0.5,0.7", "2020,0.6,0.8"]),
        (";", ["0;0", "5;0.436"]),
        ("\t", ["New York\t5", "San Jose\t6"]),
        (" ", ["1 2.5 a", "2 3.5 b"]),
    ],
)
def test_a_first_row_of_data_is_not_taken_for_names(read, separator, rows):
    columns = zip(*(row.split(separator) for row in rows), strict=True)
    with pytest.warns(UserWarning, match="reads like data.*--header"):
        assert read("\n".join(rows), expected=["2"]) == {str(k + 1): list(cells) for k, cells in enumerate(columns)}


@pytest.mark.parametrize(
    "content",
    [
        "country,2019,2020\nChile,5,6\nPeru,7,8",
        "id,400,402\n1,0.5,0.6\n2,0.7,0.8",
        "0,1,2\n0.5,0.6,0.7",
        "colour,shape\nred,round\nblue,round",
        "x1,2nd,y\n1,2,3",
        "1st,2nd\n1,2",
        "#,name,hp\n1,Ivy,45\n2,Bud,60",
    ],
)
def test_names_that_look_like_data(read, content):
    assert list(read(content)) == content.partition("\n")[0].split(",")


def test_the_user_settles_the_header(read):
    assert read("a,b\nc,d\n", header=False) == {"1": ["a", "c"], "2": ["b", "d"]}
    assert read("5,9\n1,2\n", header=True) == {"5": ["1"], "9": ["2"]}
    assert read("0,1\n5,6\n", header=False) == {"1": ["0", "5"], "2": ["1", "6"]}
    assert list(read("kind,400,410\nx,0.5,0.6\n", expected=["kind"])) == ["kind", "400", "410"]
    assert read(workbook(data=[[1.234, 2], [3, 4]])) == {"1": ["1.234", "3"], "2": ["2", "4"]}


def test_the_series_of_the_books_author(read):
    assert read("0;0\r\n5;0,436\r\n10;1,736\r\n") == {"1": ["0", "5", "10"], "2": ["0", "0.436", "1.736"]}


@pytest.mark.parametrize(
    "content",
    [
        "a b y\n0.5 2 7\n-1.5 3 8.25\n",
        "     a   b      y\n   0.5   2      7  \n  -1.5   3   8.25\n\n",
        "a b\ty\n0.5  2\t7\n-1.5  3\t8.25\n",
        "a b y\n0,5 2 7\n-1,5 3 8,25\n",
        "# a b y\n0.5 2 7\n-1.5 3 8.25\n# the end\n",
        "% a b y\n0.5 2 7\n-1.5 3 8.25\n",
        "# a,b,y\n0.5,2,7\n-1.5,3,8.25\n",
        "#a\tb\ty\n0.5\t2\t7\n-1.5\t3\t8.25\n",
        "# Run 4, in May\n#\n# a, b, y\n0.5, 2, 7\n-1.5, 3, 8.25\n",
        "# one, two, three\n" * 150 + "a,b,y\n0.5,2,7\n## second day\n-1.5,3,8.25\n",
        '"a", "b", "y"\n"0.5", 2, 7\n-1.5, "3" , 8.25\n',
    ],
)
@pytest.mark.parametrize("expected", [[], ["y"], ["a", "b"]])
def test_spaces_and_comments(read, content, expected):
    assert read(content, expected=expected) == NUMBERS


def test_spaces_within_cells_and_names_split_nothing(read):
    assert read('mpg name\n18.0   "ford torino"\n15.0\t"amc rebel"\n')["name"] == ["ford torino", "amc rebel"]
    assert read("body mass\n3 750\n4 100\n", expected=["body mass"]) == {"body mass": ["3750", "4100"]}
    assert read("city\nNew York\nSan Jose\n", expected=["city"]) == {"city": ["New York", "San Jose"]}
    assert read("the day,the sum\n1 Feb 2024,5\n2 Feb 2024,6\n")["the sum"] == ["5", "6"]
    assert read("room no\tfloor area\nA 1\t12 m\nB 2\t14 m\n")["room no"] == ["A 1", "B 2"]
    assert read("room no,floor area\nA 1,12 m\nB 2,14 m\n")["room no"] == ["A 1", "B 2"]


@pytest.mark.parametrize(
    "content",
    [
        '"a","b","y"\n"1",0.5,2,7\n"2",-1.5,3,8.25\n',
        '"a" "b" "y"\n"1" 0.5 2 7\n"2" -1.5 3 8.25\n',
        "a\tb\ty\n1\t0.5\t2\t7\n2\t-1.5\t3\t8.25\n",
        '"";"a";"b";"y"\n"1";0,5;2;7\n"2";-1,5;3;8,25\n',
    ],
)
def test_row_names_from_r(read, content):
    assert read(content, expected=["y"]) == {"Unnamed: 0": ["1", "2"], **NUMBERS}


def test_one_column_beside_row_names(read):
    assert read('"x"\n"1" 0.5\n"2" 1.5\n', expected=["x"])["x"] == ["0.5", "1.5"]


def test_a_decimal_comma_is_not_taken_for_row_names(read):
    with pytest.raises(ValueError, match="Row 2 has 3 cells"):
        read("id,price\n1,2,5\n2,3,7\n")


@pytest.mark.parametrize(
    "pack",
    [
        gzip.compress,
        bz2.compress,
        lzma.compress,
        lambda content: zipped(table=content),
        lambda content: zipped(**{"d/t.csv": content, "README.txt": "Hello", "__MACOSX/d/._t.csv": "x"}),
    ],
)
def test_compressed_files(read, pack, monkeypatch):
    assert read(pack(PLAIN.encode())) == TABLE
    monkeypatch.setattr(limits, "MAX_BYTES", 2000)
    with pytest.raises(ValueError, match="bytes when unpacked"):
        read(pack(PLAIN.encode() * 100))


def test_choice_within_an_archive(read):
    content = zipped(**{"train.csv": PLAIN, "test.csv": "a,b\n1,2\n"})
    assert read(content, sheet="train.csv") == TABLE
    with pytest.raises(ValueError, match=r"train\.csv.*--sheet"):
        read(content)


def test_arff(tmp_path):
    head = (
        "% A note\n@RELATION r\n@attribute 'body mass' REAL\n@attribute grade {1, 2}\n@attribute note string\n@DATA\n"
    )
    (path := tmp_path / "t").write_text(head + "1.5, 2, 'it\\'s, fine'\n% skipped\n?,1,b\n{0 4, 2 'x y'}\n")
    table, _ = read_table(path)
    assert table.to_dict("list") == {
        "body mass": ["1.5", "?", "4"],
        "grade": ["2", "1", "1"],
        "note": ["it's, fine", "b", "x y"],
    }
    assert (table["grade"].dtype, list(table.index)) == ("category", [7, 9, 10])


@pytest.mark.parametrize("name", ["iris.csv", "wine_data.csv", "breast_cancer.csv", "digits.csv.gz"])
def test_the_files_of_scikit_learn(name):
    x, y = getattr(datasets, "load_" + name.split(".")[0].removesuffix("_data"))(return_X_y=True)
    table, _ = read_table(str(files("sklearn.datasets.data") / name))
    assert np.array_equal(table.to_numpy(float), np.column_stack([x, y]))


def test_quotes_newlines_and_late_trailing_separators_agree_with_pandas(read):
    notes = np.random.default_rng(0).choice(['say "hi"', "a,b", "two\nlines", "5' 3\"", "plain"], 500)
    frame = pd.DataFrame({"note": notes, "x": np.arange(500).astype(str)})
    assert read(frame.to_csv(index=False).rstrip() + ",,\n") == frame.to_dict("list")


def test_quotes_between_tabs_may_be_plain_text(read):
    assert read('y\ttext\nham\t"Ok" then\nspam\t"Win\n')["text"] == ['"Ok" then', '"Win']


def test_files_joined_end_to_end(read):
    with pytest.warns(UserWarning, match="Row 4 repeats the header"):
        assert read(PLAIN * 2) == {name: cells * 2 for name, cells in TABLE.items()}


def test_options_for_missing_cells_and_dates(read):
    assert read("a,b\n-999,x\n2,-999\n", missing=["-999"]) == {"a": ["", "2"], "b": ["x", ""]}
    assert read("a,b\n-999.0,x\n2.5,y\n", missing=["-999"])["a"] == ["", "2.5"]
    content = "day,hour\n01/02/2024,00.00.00\n03/04/05 10:00,01.02.00\n"
    assert read(content, date_order="mdy") == {
        "day": ["2024-01-02", "04 MAR 05 10:00"],
        "hour": ["00.00.00", "01.02.00"],
    }
    assert read("day\n24-01-31\n", date_order="ymd") == {"day": ["31 JAN 24"]}


def test_new_rows_are_read_as_the_training_rows_were(read, tmp_path):
    (path := tmp_path / "train").write_bytes("площадь;цена\n5.172;51,7\n".encode("cp1251"))
    _, earlier = read_table(path, encoding="cp1251")
    for encoding in ("cp1251", "utf-8"):
        assert read("площадь\n2.500\n".encode(encoding), earlier=earlier) == {"площадь": ["2500"]}
    assert read("площадь\n2.500\n3.25\n", earlier=earlier) == {"площадь": ["2.500", "3.25"]}
    with pytest.raises(ValueError, match="--decimal"):
        read("id,площадь\n1,2.500\n", earlier=earlier)


def test_new_rows_without_a_header_take_the_training_names(read):
    options = {"layouts": [["1", "2", "3"], ["2", "3"]], "earlier": Notation(header=False), "expected": ["2", "3"]}
    assert read("5,6\n", **options) == {"2": ["5"], "3": ["6"]}
    assert read("a,b,c\n", **options) == {"1": ["a"], "2": ["b"], "3": ["c"]}
    with pytest.raises(ValueError, match="no header and 4 columns"):
        read("5,6,7,9\n", **options)
    with pytest.raises(ValueError, match=r"--no-header.*order: b"):
        read("5\n", layouts=[["a", "b"], ["b"]], expected=["b"])
    series = Notation(header=False, separator=";", decimals={"1": ",", "2": ","})
    assert read("2,5\n3,5\n", earlier=series, expected=["1"], layouts=[["1", "2"], ["1"]]) == {"1": ["2.5", "3.5"]}
