import csv
import io

import numpy as np
import pandas as pd

from retroprop.reports.spreadsheet import write_csv


def written(columns):
    write_csv(pd.DataFrame(columns), stream := io.StringIO())
    return stream.getvalue()


def cells(columns):
    return [cell for (cell,) in csv.reader(io.StringIO(written(columns)))]


def test_numbers_signs_and_plain_labels_are_unchanged():
    labels = ["-", "+", "-3.5", "+1", "-1e-05", "007", "A-", 'a, "b"', "two\nlines"]
    assert cells({"y": labels}) == ["y", *labels]
    assert written({"a": [-0.1, np.nan], "b": np.float32([0.1, 2]), "c": [-1, 2]}) == "a,b,c\n-0.1,0.1,-1\n,2.0,2\n"


def test_formulas_stay_text():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"]
    assert cells({"=y": formulas}) == ["'=y", *(f"'{formula}" for formula in formulas)]
    assert cells({"y": ["a\r=1"]}) == ["y", "a\n=1"]


def test_every_row_is_written():
    assert cells({"y": ["a", None]}) == ["y", "a", ""]
    assert cells({"y": range(50_001)})[1:] == [str(k) for k in range(50_001)]
