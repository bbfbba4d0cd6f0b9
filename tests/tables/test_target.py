import pandas as pd
import pytest

from retroprop.tables.reading.target import split_target


def split(values, task=None, name="y"):
    return split_target(pd.DataFrame({"x": range(len(values)), name: values}), name.upper(), task)


def test_labels_merge_into_their_commonest_spelling():
    target = split(["yes", "Yes", "NA", "No", "Yes ", None, "-", "None"])
    assert target.values.tolist() == ["Yes", "Yes", "No", "Yes", "-", "None"]
    assert target.inputs.to_dict("list") == {"x": [0, 1, 3, 4, 6, 7]}
    assert (target.name, target.task, target.dropped_rows) == ("y", "classes", 2)


@pytest.mark.parametrize(
    "labels", [["007", "1.0", "TRUE", "None"], ["0", "1"], ["1", "2", "3+"], ["+", "-"], [f"{k:03}" for k in range(15)]]
)
def test_classes_keep_their_spelling(labels):
    target = split(labels * 3)
    assert (target.task, target.values.tolist()) == ("classes", labels * 3)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1.5", "n/a", "2.5", "-"], [1.5, 2.5]),
        ([1, 4, 9, 16], [1, 4, 9, 16]),
        (["$5.5", "$7"], [5.5, 7]),
        (list(range(11)) * 3, list(range(11)) * 3),
    ],
)
def test_numbers(values, expected):
    target = split(values)
    assert (target.task, target.values.tolist()) == ("numbers", expected)


def test_the_task_can_be_overridden():
    assert split([0, 1, 1, 0]).reason == "it has only 2 whole numbers"
    assert split([0, 1, 1, 0], "numbers").values.tolist() == [0.0, 1.0, 1.0, 0.0]
    assert split([0.5, 1.5], "classes").values.tolist() == ["0.5", "1.5"]
    assert split(range(30), "numbers", name="index").values.tolist() == list(range(30))


@pytest.mark.parametrize(
    ("values", "name", "message"),
    [
        (["a", "A"], "y", "only one value"),
        ([None, "NA"], "y", "no values"),
        ([f"person {k}" for k in range(30)], "y", "identifier"),
        (range(30), "id", "identifier"),
        ([f"class {k}" for k in range(1001)] * 2, "y", "1,001 classes"),
        (["1.5", "2.5", "oops"], "y", "row 2: 'oops'"),
        (["0", "1"] * 9 + ["l"], "y", "'l' is not a number.*--task classes"),
        (["0", "1", "inf"], "y", "infinity"),
    ],
)
def test_unusable_targets(values, name, message):
    with pytest.raises(ValueError, match=message):
        split(values, name=name)


def test_a_near_name_is_suggested():
    with pytest.raises(ValueError, match="Did you mean 'species'"):
        split_target(pd.DataFrame({"species": ["a"], "x": [1]}), "speceis")
