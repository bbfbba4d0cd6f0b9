import datetime
import json
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from retroprop.tables.reading import limits
from retroprop.tables.reading.columns import Columns

NAN = np.nan


def fit(values, **options):
    return Columns.fit(pd.DataFrame({"x": values}), **options)


def numbers(fitted, values):
    return fitted.transform(pd.DataFrame({"x": values}))[0][:, 0]


def codes(fitted, values):
    return fitted.transform(pd.DataFrame({"x": values}))[1][:, 0].tolist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1.5", " 2 ", "-3e2", "+.5"], [1.5, 2, -300, 0.5]),
        (["1", "NA", "n/a", "", None, "?", "-", "None", "#DIV/0!", "2"], [1, *[NAN] * 8, 2]),
        (["−1", "１２"], [-1, 12]),
        (["$5", "-$7.5"], [5, -7.5]),
        (["12%", "50 %"], [0.12, 0.5]),
        (["39.1 mm", "40 mm"], [39.1, 40]),
        ([1, "2.5", Decimal("3.5"), None], [1, 2.5, 3.5, NAN]),
        (pd.array([1, None, 3]), [1, NAN, 3]),
        (pd.to_timedelta([1, 2], unit="min"), [60, 120]),
    ],
)
def test_numbers(values, expected):
    assert_array_equal(numbers(fit(values), values), expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "2", "oops"], r"'x', row 2: 'oops'.*--categorical or --ignore"),
        ([*map(str, range(9)), *["pending"] * 20], "'pending'"),
        (["1,5", "2,5"], "'1,5' is not a number"),
        ([f"{k} kg" for k in range(30)] + ["300 g"], "'300 g'"),
        ([1.0, np.inf], r"row 1: 'inf' is infinity"),
        (["1", "-Infinity"], "is infinity"),
        (["01/02/2024", "03/04/2024"], "day first or month first"),
        (["2024-01-31", "2024-02-31"], "'2024-02-31' is not a date"),
        ([None, None], "'x': empty"),
    ],
)
def test_doubtful_columns_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        fit(values)


def test_a_stray_word_is_refused_in_new_rows_too():
    with pytest.raises(ValueError, match="'oops' is not a number"):
        numbers(fit([1, 2]), ["oops"])


def test_categories():
    fitted = fit(["Red", "Red", "blue ", "RED", None, "None"])
    assert fitted.level_counts == [4]
    assert codes(fitted, [" red", "Blue.", "none", "NA", "green"]) == [2, 0, 1, 3, -1]
    assert codes(fit(["1st", "2nd", "3rd"]), ["2nd", None]) == [1, -1]
    assert codes(fit(["Adélie", "x"]), ["ADE\u0301LIE"]) == [0]


def test_typed_and_written_values_agree():
    fitted = fit([1, 2.5, 7], categorical=["X"])
    assert codes(fitted, ["1", "2.50", "007"]) == codes(fitted, [1.0, 2.5, 7.0]) == [0, 1, 2]
    assert codes(fit(pd.Categorical([3, 4, None])), ["4", "3.0", ""]) == [1, 0, 2]
    assert codes(fit([True, False]), ["TRUE", "false", 1]) == [1, 0, 1]
    assert codes(fit(pd.array([True, False, None])), [True, None]) == [1, 2]
    assert_array_equal(numbers(fit([0, 1]), [True, False]), [1, 0])


def test_rare_levels_are_pooled():
    fitted = fit(["common"] * 50 + [f"rare {k}" for k in range(500)] * 2)
    assert fitted.level_counts == [limits.MAX_LEVELS]
    assert codes(fitted, ["common", "rare 99"]) == [0, -1]


@pytest.mark.parametrize(
    "values",
    [
        ["1999-02-01", "2024-01-31"],
        ["1999/2/1", "2024/1/31"],
        ["01/02/1999", "31/01/2024"],
        ["2/1/99", "1/31/24"],
        ["01.02.1999", "31.01.2024"],
        ["1.2.99", "31.1.24"],
        ["Feb-99", "31-Jan-24"],
        ["1 Feb 1999", "January 31, 2024"],
        ["2/1/1999 12:00 AM", "1/31/2024 12:00 AM"],
        ["1999-02-01T01:00:00+01:00", "2024-01-31T00:00:00Z"],
        pd.to_datetime(["1999-02-01", "2024-01-31"]),
    ],
)
def test_dates(values):
    fitted = fit(values)
    assert fitted.number_names == ["x (days)", "x (year sine)", "x (year cosine)", "x (weekday)"]
    assert_array_equal(numbers(fitted, values), [10623, 19753])
    assert_array_equal(numbers(fitted, values[:1]), [10623])
    assert_array_equal(numbers(fitted, [None]), [NAN])


def test_time_of_day_is_an_input_where_it_is_given():
    frame = pd.DataFrame({"x": ["2024-01-01 06:00", "2024-01-02 12:00"]})
    assert_allclose(Columns.fit(frame).transform(frame)[0][:, 3:], [[0, 1, 0], [1, 0, -1]], atol=1e-9)


def test_what_is_ignored_and_why():
    count = np.arange(1, 51)
    names = [f"person {k}" for k in count]
    frame = pd.DataFrame({"x": count, "PassengerId": count, "name": names, "one": 1, "void": None, 7: count})
    fitted = Columns.fit(frame, ignore=["7"])
    assert fitted.required == ["x"]
    assert fitted.describe() == [
        ("x", "number", "1 to 50"),
        ("PassengerId", "ignored", "identifier or row number"),
        ("name", "ignored", "identifier or free text"),
        ("one", "ignored", "constant"),
        ("void", "ignored", "empty"),
        ("7", "ignored", "as asked"),
    ]


def test_the_only_inputs_are_kept():
    assert Columns.fit(pd.DataFrame({"id": range(50)})).required == ["id"]
    assert Columns.fit(pd.DataFrame({"a": [1.5], "b": ["red"]})).required == ["a", "b"]


def test_columns_are_matched_by_name():
    fitted = Columns.fit(pd.DataFrame({"body_mass": [1, 2], 0: [3, 4]}))
    found, no_codes = fitted.transform(pd.DataFrame({"0": [6], "extra": ["?"], " Body Mass": [5]}))
    assert found.tolist() == [[5, 6]]
    assert (no_codes.shape, no_codes.dtype) == ((1, 0), np.int32)
    with pytest.raises(ValueError, match="no column 'body_mass'"):
        fitted.transform(pd.DataFrame({0: [1]}))


def test_names_that_differ_only_in_case_stay_apart():
    fitted = Columns.fit(pd.DataFrame({"x": [1, 2], "X": [3, 4]}))
    assert fitted.transform(pd.DataFrame({"X": [6], "x": [5]}))[0].tolist() == [[5, 6]]
    with pytest.raises(ValueError, match="no column 'X'"):
        fitted.transform(pd.DataFrame({"x": [5]}))


def test_round_trips():
    frame = pd.DataFrame({"a": ["5%", "6%"], "b": ["x", None], "c": ["31/01/2024", "01/02/2024"], "d": 1})
    fitted = Columns.fit(frame)
    assert Columns.from_json(json.loads(json.dumps(fitted.to_json()))) == fitted
    assert pickle.loads(pickle.dumps(fitted)) == fitted
    with pytest.raises(ValueError, match="damaged"):
        Columns.from_json({"columns": [{"name": "a"}]})


def test_limit_on_inputs(monkeypatch):
    monkeypatch.setattr(limits, "MAX_INPUTS", 2)
    with pytest.raises(ValueError, match="more than 2 inputs"):
        fit(["a", "b", "c"])


def described(values):
    return Columns.fit(pd.DataFrame({"x": values, "other": range(len(values))})).describe()[0][1:]


def test_common_spellings_are_levels_of_their_own_and_a_rare_one_joins():
    fitted = fit(["AA", "Aa", "aa"] * 10)
    assert sorted(codes(fitted, ["AA", "Aa", "aa", "aA"])) == [-1, 0, 1, 2]
    fitted = fit(["male", "female"] * 30 + ["MALE"] * 1)
    assert codes(fitted, ["male", "MALE", "Male", "female"]) == [1, 1, 1, 0]
    assert "'MALE' is read as 'male'" in fitted.describe()[0][2]
    assert sorted(codes(fit(["3.1", "3.10", "3.2"] * 10), ["3.1", "3.10", "3.2"])) == [0, 1, 2]


def test_na_among_codes_is_a_level_apart_from_missing():
    assert codes(fit(["EU", "NA", "AS", None] * 3), ["NA", "", "n/a"]) == [0, 3, 3]
    assert codes(fit(["EU", "NA", "AS"] * 3), ["NA", None]) == [0, 0]  # pandas reads NA as missing


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([f"PX {k}" if k % 4 == 0 else str(k) for k in range(1000, 1060)], "ignored"),
        ([f"C{k}" if k % 50 == 0 else str(k) for k in range(1000, 1300)] * 2, "category"),
        (["85123A", "71053", "84406B", "22752", "21730", "22633"] * 4, "category"),
        (["250.83", "428", "V57", "E909", "414.01", "786"] * 4, "category"),
        (["0", "1", "2", "3+"] * 9, "category"),
        (["2", "4", "more"] * 9, "category"),
        ([f"{k / 10}" for k in range(99)] + ["2.50"], "number"),
        (["2.5", "3.5"] * 30 + ["2.50"], "number"),
    ],
)
def test_codes_among_numbers(values, kind):
    assert described(values)[0] == kind


@pytest.mark.parametrize("strays", [["1O0"], ["12K", "5M", "7K"], ["12 kg", "13 kg", "14 kg"], ["n.d.", "<5", "ask"]])
def test_strays_among_measurements_are_no_codes(strays):
    with pytest.raises(ValueError, match="is not a number"):
        fit([*map(str, range(60)), *strays])


@pytest.mark.parametrize(
    ("values", "hours"),
    [
        (["03:45", "22:30", None], [3.75, 22.5, NAN]),
        (["3:45:36", "0:00:01.8"], [3.76, 0.0005]),
        (["00.00.00", "10.03.00", "18.30.00"], [0, 10.05, 18.5]),
        (["12:15 AM", "12:30 pm", "1:00:36 p.m."], [0.25, 12.5, 13.01]),
        (["3 PM", "4 PM"], [15, 16]),
        (["9h30", "14h15"], [9.5, 14.25]),
        (["59:24", "1:03:00"], [0.99, 1.05]),
        ([datetime.time(6, 30), datetime.time(7)], [6.5, 7]),
    ],
)
def test_times(values, hours):
    assert described(values)[0] == "time"
    assert_allclose(numbers(fit(values), values), hours)


def test_midnight_is_near_the_minute_before():
    frame = pd.DataFrame({"x": ["23:59", "00:00"]})
    before, after = Columns.fit(frame).transform(frame)[0][:, 1:]
    assert_allclose(before, after, atol=0.005)
    with pytest.raises(ValueError, match="'noon' is not a time"):
        numbers(Columns.fit(frame), ["noon"])


@pytest.mark.parametrize(
    "form", ["%m/%d/%y", "%d.%m.%y", "%d-%m-%y", "%d-%b-%y", "%d%b%y", "%d %B %y", "%b %d, %y", "%d/%m/%y %H.%M"]
)
@pytest.mark.parametrize(("first", "last"), [(1945, 1999), (1925, 2005), (1995, 2024), (2021, 2035)])
def test_two_digit_years_stay_together(form, first, last):
    days = pd.to_datetime([f"{year}-06-{13 + year % 15}" for year in range(first, last + 1)])
    fitted = fit(days.strftime(form))
    assert_array_equal(numbers(fitted, days.strftime(form)), numbers(fitted, days))
    beyond = pd.to_datetime([f"{first - 3}-06-15", f"{last + 3}-06-15"])
    assert_array_equal(numbers(fitted, beyond.strftime(form)), numbers(fitted, beyond))


def test_a_model_that_kept_no_century_reads_years_from_1969():
    stored = {"columns": [{"name": "x", "kind": "date", "detail": "", "day_first": False}]}
    assert numbers(Columns.from_json(stored), ["12/31/69", "12/31/68"]).tolist() == [-1, 36159]


def test_a_year_that_may_stand_first_is_not_taken_for_a_day():
    with pytest.raises(ValueError, match=r"year first.*--date-order"):
        fit(pd.date_range("2023-01-01", periods=500).strftime("%y-%m-%d"))
