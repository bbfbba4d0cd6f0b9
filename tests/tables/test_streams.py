import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import root_mean_squared_error

import retroprop as rp

DRAW = np.random.default_rng(0)
X = DRAW.normal(size=(1200, 4))
Y = 2 * X[:, 0] - X[:, 1] + 0.1 * DRAW.normal(size=len(X))


@cache
def _fitted():
    return pickle.dumps(rp.Regressor(members=2, random_state=0).fit(X[:300], Y[:300]))


def fitted():
    return pickle.loads(_fitted())


def error(model):
    return root_mean_squared_error(Y, model.predict(X))


def one_by_one(model, rows):
    for row in rows:
        model.partial_fit(X[row : row + 1], Y[row : row + 1])
    return model


@pytest.mark.parametrize("target", [Y[0], 1e6], ids=["a known row", "a wild one"])
def test_one_more_row_leaves_a_fitted_model_sound(target):
    before = error(model := fitted())
    assert error(model.partial_fit(X[:1], [target])) < 1.02 * before
    assert error(one_by_one(model, range(200))) < 1.2 * before


def test_a_fitted_model_still_follows_new_rows():
    model = fitted()
    for _ in range(5):
        model.partial_fit(X, Y + 3)
    assert root_mean_squared_error(Y + 3, model.predict(X)) < 0.3


def test_the_row_that_prepares_a_stream_anew_does_no_harm():
    before = error(model := one_by_one(rp.Regressor(random_state=0), range(1023)))
    assert error(one_by_one(model, [1023])) < 1.2 * before < 0.4


def test_rows_that_overflow_are_not_learned():
    before = (model := fitted()).predict(X)
    with pytest.raises(ValueError, match="these rows were not learned"):
        model.partial_fit(X[:1], [1e300])
    assert np.array_equal(model.predict(X), before)
    assert error(one_by_one(model, [0])) < 0.2


@pytest.mark.parametrize(
    "site",
    [["p", "q", "r"], [0, 1e-4, 2e-4], [7, 5e4, -3e4], [np.nan, 1, 2], [None, "q", "r"]],
    ids=["levels", "tiny", "huge", "empty number", "empty text"],
)
def test_a_column_that_was_constant_at_first_is_learned(site):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"a": draw.normal(size=3000), "site": [value for value in site for _ in range(1000)]})
    y = frame["a"].to_numpy() + np.repeat([0, 5, -5], 1000)
    for table in (frame, frame.to_numpy()) if frame["site"].dtype == float else (frame,):
        model, rows = rp.Regressor(random_state=0), getattr(table, "iloc", table)
        for picked in (*np.arange(3000).reshape(3, -1), *(draw.permutation(3000) for _ in range(8))):
            model.partial_fit(rows[picked], y[picked])
        assert model.score(table, y) > 0.98


def test_growing_changes_no_answer(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "same": 1.0, "kind": np.where(X[:, 1] > 0, "p", "q")})
    model = rp.Regressor(members=2, epochs=5, lr=0.01, random_state=0).fit(frame, Y)
    before, width = model.predict(frame), model.inputs(frame).shape[1]
    new = pd.DataFrame({"a": [1e3, np.nan], "same": [1.0, 2.0], "kind": ["r", None]})
    model.set_params(lr=1e-12).partial_fit(new, [0, 0])
    assert model.inputs(frame).shape[1] == width + 5  # a ramp, a missing mark, a number and two levels
    assert model.predict(frame) == pytest.approx(before, abs=1e-6)
    rp.save(model, tmp_path / "model")
    assert np.array_equal(rp.load(tmp_path / "model").predict(new), model.predict(new))


def test_a_stream_goes_on_alike_after_pickling():
    model = one_by_one(rp.Regressor(random_state=0).partial_fit(X[:1000], Y[:1000]), range(5))
    twin = pickle.loads(pickle.dumps(model))
    assert np.array_equal(*(one_by_one(own, range(5, 50)).predict(X) for own in (model, twin)))


def test_the_kernel_learns_as_a_plain_torch_loop_does():
    model = rp.Regressor(optimizer="sgd", lr=0.01, random_state=0).partial_fit(X[:1000], Y[:1000])
    model.net_.members[0].layers[0].weight.data *= 0.5  # an edit between calls counts
    net = pickle.loads(pickle.dumps(model.net_))
    for rows in (slice(0, 1), slice(1, 9), slice(9, 41)):
        x, y = model.inputs(X[rows]), torch.from_numpy(model.coding_.encode(Y[rows]).values)
        descent = torch.optim.SGD(net.parameters(), 0.01 * (len(x) / 32) ** 0.5)
        descent.zero_grad()
        (((net(x) - y) ** 2).mean() / 2).backward()
        descent.step()
        model.partial_fit(X[rows], Y[rows])
    torch.testing.assert_close(model.net_.state_dict(), net.state_dict())


def test_levenberg_marquardt_learns_from_a_stream():
    model = rp.Regressor((4,), optimizer="lm", batch_size=None, random_state=0)
    for first in range(0, 6000, 200):
        model.partial_fit(X[first % 1200 :][:200], Y[first % 1200 :][:200])
    assert error(model) < 0.3


@pytest.mark.parametrize("rows", [1, 20])
def test_class_weights_count_across_calls(rows):
    labels = np.where(np.arange(len(X)) % 5, "1", "2")

    def share_of_the_rare(class_weight):
        model = rp.Classifier(class_weight=class_weight, random_state=0)
        for first in range(0, len(X), rows):
            model.partial_fit(X[first : first + rows], labels[first : first + rows], classes=["1", "2"])
        return model.predict_proba(X)[:, 1].mean()

    assert share_of_the_rare(None) < 0.3 < 0.5 < share_of_the_rare({"2": 10})
    assert share_of_the_rare({"1": 0}) > 0.9


def test_multilabel_classes():
    y, model = (X[:, :3] > 0) * 1, rp.Classifier(random_state=0)
    model.partial_fit(X[:1], y[:1], classes=[0, 1, 2])
    for _ in range(5):
        model.partial_fit(X, y, classes=[0, 1, 2])
    assert (model.predict(X) == y).mean() > 0.95
    with pytest.raises(ValueError, match="differs from the earlier classes"):
        model.partial_fit(X, y, classes=[0, 1, 2, 3])
