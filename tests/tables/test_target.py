import pandas as pd
import pytest

from retroprop.tables.reading.target import split_targets


def split(values, task=None, name="y", labels=()):
    return split_targets(pd.DataFrame({"x": range(len(values)), name: values}), [name.upper()], task, labels)[1][0]


def test_labels_merge_into_their_commonest_spelling():
    target = split(["yes", "Yes", "NA", "No", "Yes ", None, "-", "None"])
    assert target.values.tolist() == ["Yes", "Yes", "No", "Yes", "-", "None"]
    assert (target.name, target.task) == ("y", "classes")
    assert target.notes[:2] == ["'yes' is read as 'Yes'.", "2 rows without a target are left out."]


@pytest.mark.parametrize("labels", [["AA", "Aa", "aa"], ["3.1", "3.10", "3.9"], ["7", "007"], ["mW", "MW"]])
def test_common_spellings_stay_apart(labels):
    target = split(labels * 10)
    assert (target.task, target.values.tolist()) == ("classes", labels * 10)


def test_a_rare_genotype_is_no_misspelling():
    values = ["AA"] * 81 + ["Aa"] * 18 + ["aa"]
    assert split(values).values.tolist() == values


def test_a_final_dot_or_zero_never_makes_a_class():
    assert set(split(["<=50K", "<=50K.", ">50K", ">50K."] * 5).values) == {"<=50K", ">50K"}
    assert set(split(["0", "0.0", "1", "1.0"] * 5).values) == {"0", "1"}


@pytest.mark.parametrize("labels", [["EU", "APAC", "NA"], ["Ca", "Mg", "Na"], ["NA", "SA"]])
def test_na_among_codes_is_a_class(labels):
    target = split([*labels * 3, ""])
    assert target.values.tolist() == labels * 3
    assert "--missing N" in target.notes[0]


@pytest.mark.parametrize("labels", [["yes", "no"], ["YES", "NO"], ["EMEA", "LATAM"]])
def test_na_among_words_is_missing_unless_told(labels):
    values = [*labels, "NA"] * 3
    assert split(values).values.tolist() == labels * 3
    assert "give --label NA" in split(values).notes[-1]
    assert split(values, labels=["NA"]).values.tolist() == values


def test_several_targets_share_their_rows():
    frame = pd.DataFrame({"x": [1, 2, 3, 4], "a": ["p", None, "q", "p"], "b": [0.5, 1.5, 2.5, None]})
    inputs, targets = split_targets(frame, ["b", "a"])
    assert inputs.to_dict("list") == {"x": [1, 3]}
    assert [target.values.tolist() for target in targets] == [[0.5, 2.5], ["p", "q"]]
    with pytest.raises(ValueError, match="twice"):
        split_targets(frame, ["a", "A"])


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
        (["a", "a", "A"], "y", "only one value"),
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
        split_targets(pd.DataFrame({"species": ["a"], "x": [1]}), ["speceis"])
