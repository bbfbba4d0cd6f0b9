import math

import pytest
import torch

import retroprop as rp

HEADER = """bool_in=1
real_in=1
bool_out=1
real_out=0
training_examples=2
validation_examples=1
test_examples=1
"""


def test_truth_tables_are_in_the_books_order():
    for table, answers in (("and_", [1, 0, 0, 0]), ("or_", [1, 1, 1, 0]), ("xor", [0, 1, 1, 0])):
        x, y = getattr(rp.datasets, table)()
        assert x.tolist() == [[1, 1], [1, 0], [0, 1], [0, 0]]
        assert y.flatten().tolist() == answers
    x, y = rp.datasets.and_((5, -3))
    assert torch.cat([x, y], 1).tolist() == [[5, 5, 5], [5, -3, -3], [-3, 5, -3], [-3, -3, -3]]


def test_digits():
    x, y = rp.datasets.digits()
    assert x.sum(1).tolist() == [6, 2, 5, 5, 4, 5, 6, 3, 7, 6]
    assert x[4].tolist() == [0, 1, 1, 1, 0, 1, 0]
    assert (y @ y.new_tensor([8, 4, 2, 1])).tolist() == list(range(10))


def test_series_and_its_split():
    x, y = rp.datasets.series()
    raw = [degrees * math.sin(math.radians(degrees)) for degrees in range(0, 1801, 5)]
    assert y.flatten().tolist() == pytest.approx([(value - min(raw)) / (max(raw) - min(raw)) for value in raw])
    split = rp.datasets.series_split()
    assert [len(part) for part, _ in split] == [217, 72, 72]
    assert torch.equal(torch.cat([part for part, _ in split]).sort(0).values, x)


def test_breast_cancer_is_scaled_by_its_training_rows_alone():
    split = rp.datasets.breast_cancer()
    assert sum(y.sum() for _, y in split) == 212
    assert len(torch.cat([x for x, _ in split]).unique(dim=0)) == 569
    assert (split.train[0].amin(0) == 0).all() and (split.train[0].amax(0) == 1).all()
    assert split.test[0].max() > 1


def test_proben1(tmp_path):
    (path := tmp_path / "tiny.dt").write_text(HEADER + "1 0.5 1\n0 0.25 0\n1 0.75 0\n0 0.1 1\n\n")
    train, validation, test = rp.datasets.proben1(path)
    assert [part.tolist() for part in train] == [[[1, 0.5], [0, 0.25]], [[1], [0]]]
    assert [part.tolist() for part in validation] == [[[1, 0.75]], [[0]]]
    assert [part.tolist() for part in test] == [[[0, 0.1]], [[1]]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "cannot read"), ("a,b\n1,2\n", "must set bool_in"), (HEADER + "1 0.5 1\n", "promises 4 rows of 3")],
)
def test_proben1_names_what_is_wrong(tmp_path, text, cause):
    if text:
        (tmp_path / "bad.dt").write_text(text)
    with pytest.raises(ValueError, match=cause):
        rp.datasets.proben1(tmp_path / "bad.dt")
