import io
import pickle
import threading

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.datasets import load_wine, make_friedman1
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, train_test_split
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import retroprop as rp
from retroprop.training.sweeps.blocks import Block


def shop(count=300, seed=0):
    """A raw frame, and two targets that depend on each kind of column."""
    draw = np.random.default_rng(seed)
    size, colour = draw.uniform(1e4, 5e4, count), draw.choice(["red", "green", "blue"], count)
    price = size / 100 + 300 * (colour == "red")
    size[::25] = np.nan
    frame = pd.DataFrame({"id": [f"n{k}" for k in range(count)], "size": size, "colour": colour})
    return frame, price, np.where(price > 450, "dear", "cheap")


@pytest.mark.slow
@parametrize_with_checks([rp.Classifier(), rp.Regressor()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", [rp.Classifier, rp.Regressor])
def test_in_full_batch_a_weight_is_a_number_of_copies(kind):
    frame, price, label = shop(80)
    y, counts = label if kind is rp.Classifier else price, np.arange(80) % 4
    options = {"batch_size": None, "early_stopping": False, "random_state": 0, "ignore": ["id"]}
    weighted = kind(**options).fit(frame, y, counts)
    repeated = kind(**options).fit(frame.loc[frame.index.repeat(counts)], y.repeat(counts))
    assert weighted.outputs(frame) == pytest.approx(repeated.outputs(frame), abs=1e-7)


def test_raw_frames():
    (frame, price, label), (new, new_price, new_label) = shop(), shop(seed=1)
    regressor, classifier = (
        rp.Regressor(random_state=0).fit(frame, price),
        rp.Classifier(random_state=0).fit(frame, label),
    )
    assert regressor.score(new, new_price) > 0.95
    assert classifier.score(new, new_label) > 0.95
    assert np.array_equal(regressor.predict(new[["colour", "size"]]), regressor.predict(new))
    with pytest.warns(UserWarning, match="'colour': 300 of 300 values are unknown"):
        assert np.isfinite(regressor.predict(new.assign(colour="never seen", size=None))).all()
    assert classifier.predict_proba(new).sum(1) == pytest.approx(1)
    assert isinstance(classifier.net_, torch.nn.Module)
    assert classifier.net_(classifier.inputs(new)).detach().numpy() == pytest.approx(
        classifier.predict_proba(new), abs=1e-5
    )
    assert np.array_equal(pickle.load(io.BytesIO(pickle.dumps(classifier))).predict(new), classifier.predict(new))
    with pytest.raises(ValueError, match="colour"):
        regressor.fit(frame[["colour"]].assign(colour=[1] * 299 + ["x"]), price)
    assert regressor.score(new, new_price) > 0.95


def test_several_targets():
    frame, price, label = shop()
    assert (
        rp.Regressor(random_state=0).fit(frame, np.c_[price, -1e-6 * price]).score(frame, np.c_[price, -1e-6 * price])
        > 0.95
    )
    targets = pd.DataFrame({"label": label, "colour": frame["colour"]})
    model = rp.Classifier(random_state=0).fit(frame, targets)
    assert (model.predict(frame) == targets.to_numpy()).mean() > 0.95
    assert [p.shape for p in model.predict_proba(frame)] == [(300, 2), (300, 3)]


def test_class_weights_move_the_answers():
    x, y = np.random.default_rng(0).normal(size=(400, 2)), np.arange(400) % 10 == 0
    plain, balanced = (
        rp.Classifier(class_weight=w, random_state=0).fit(x, y).predict_proba(x)[:, 1].mean()
        for w in (None, "balanced")
    )
    assert plain < 0.2 < 0.35 < balanced


def test_partial_fit_learns_from_single_raw_rows():
    (frame, price, label), (new, new_price, new_label) = shop(500), shop(seed=1)
    classifier, regressor = rp.Classifier(random_state=0), rp.Regressor(random_state=0)
    for row in range(500):
        classifier.partial_fit(frame[row : row + 1], label[row : row + 1], classes=["cheap", "dear"])
        regressor.partial_fit(frame[row : row + 1], price[row : row + 1])
    assert classifier.score(new, new_label) > 0.9
    assert regressor.score(new, new_price) > 0.9
    with pytest.raises(ValueError, match="not among the classes"):
        classifier.partial_fit(frame[:1], ["free"])


def test_both_ways_and_the_log(tmp_path):
    frame, price, _ = shop(60)
    first, second = (
        rp.Regressor(epochs=5, method=way, random_state=0, log_dir=tmp_path).fit(frame, price)
        for way in ("delta", "autograd")
    )
    assert first.predict(frame) == pytest.approx(second.predict(frame), rel=1e-3)
    assert (tmp_path / "sweep-2" / "best-1").is_dir()


@pytest.mark.slow
def test_in_a_pipeline_and_a_grid_search():
    x, y = load_wine(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), rp.Classifier(random_state=0, epochs=30))
    assert GridSearchCV(pipeline, {"classifier__lr": [1e-7, 0.01]}, cv=2).fit(x, y).best_params_ == {
        "classifier__lr": 0.01
    }


def test_xor_on_95_percent_of_seeds():
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert sum(rp.Classifier(random_state=seed).fit(x, y).score(x, y) == 1 for seed in range(40)) >= 38


def test_a_parabola_of_50_points():
    x = np.linspace(1, 100, 50)[:, None]
    assert (
        cross_val_score(rp.Regressor(random_state=0), x, x[:, 0] ** 2, cv=KFold(5, shuffle=True, random_state=0)).min()
        > 0.99
    )


@pytest.mark.slow
def test_raw_wine():
    assert cross_val_score(rp.Classifier(random_state=0), *load_wine(return_X_y=True), cv=5).mean() >= 0.96


@pytest.mark.parametrize(("dtype", "hidden"), [(float, -9999), (int, -9999), (str, "x"), (object, "x")])
def test_masked_cells_count_as_missing(dtype, hidden):
    numbers = np.random.default_rng(0).integers(0, 50, (30, 2))
    y, mask = numbers.sum(1), numbers % 7 == 0
    cells = numbers.astype(dtype)
    cells[mask] = hidden
    masked, with_nan = np.ma.array(cells, mask=mask), np.where(mask, np.nan, numbers)
    found, expected = (rp.Regressor(epochs=3, members=2, random_state=0).fit(x, y) for x in (masked, with_nan))
    assert np.array_equal(found.predict(masked), expected.predict(with_nan))
    assert np.array_equal(expected.predict(list(masked)), expected.predict(with_nan))
    assert (masked.data[mask] == hidden).all()


@pytest.mark.parametrize("estimator", [rp.Regressor, rp.Classifier])
def test_masked_targets_and_weights_are_refused(estimator):
    x, masked = np.eye(4), np.ma.masked_equal([1, 2, 9, 1], 9)
    with pytest.raises(ValueError, match="1 targets are missing"):
        estimator().fit(x, masked)
    with pytest.raises(ValueError, match=r"sample_weight has a masked \(missing\) value at row 2"):
        estimator().fit(x, [1, 2, 2, 1], sample_weight=masked)
    with pytest.raises(ValueError, match=r"y has a masked \(missing\) value at row 2"):
        estimator(epochs=1).fit(x, [1, 2, 2, 1]).score(x, masked)


def test_useless_columns_do_little_harm():
    x, y = make_friedman1(1400, 50, noise=1, random_state=0)
    model = rp.Regressor(members=2, random_state=0).fit(x[:900], y[:900])
    assert np.sqrt(np.mean((model.predict(x[900:]) - y[900:]) ** 2)) < 1.5  # the noise alone gives 1


def test_a_wave_without_noise_is_followed_more_closely_than_by_two_neighbours():
    x = np.arange(0, 1805, 5)[:, None]
    x, new, y, new_y = train_test_split(x, x[:, 0] * np.sin(np.radians(x[:, 0])), test_size=0.2, random_state=0)
    ours, neighbours = (m.fit(x, y).score(new, new_y) for m in (rp.Regressor(random_state=0), KNeighborsRegressor(2)))
    assert 1 - ours < (1 - neighbours) / 4  # half their RMSE


def test_a_sparse_matrix_counts_as_its_dense_array():
    x = sparse.random_array((30, 6), density=0.4, rng=0, format="csc")
    y = x.toarray()[:, :2] > 0
    found, expected = (
        rp.Classifier(epochs=5, random_state=0).fit(*rows) for rows in ((x, sparse.csr_array(y)), (x.toarray(), y))
    )
    assert np.array_equal(found.outputs(x), expected.outputs(x.toarray()))
    with pytest.raises(ValueError, match="which is the limit"):
        found.fit(sparse.csr_array((10**6, 5000)), np.zeros(10**6))


def test_columns_are_named_by_a_pandas_index(tmp_path):
    frame, price, _ = shop(30)
    model = rp.Regressor(epochs=1, categorical=frame.columns[1:], ignore=frame.columns[:1]).fit(frame, price)
    rp.save(model, tmp_path / "model")
    kinds = [kind for _, kind, _ in rp.load(tmp_path / "model").preparation_.columns.describe()]
    assert kinds == ["ignored", "category", "category"]


@pytest.mark.parametrize("labels", [("no", "yes"), ("0", "1"), (False, True)])
def test_class_weights_are_weights_of_rows(labels):
    x, y = np.random.default_rng(0).normal(size=(30, 2)), np.resize(labels, 30)
    by_class = rp.Classifier(epochs=5, class_weight={labels[1]: 3}, random_state=0).fit(x, y)
    by_row = rp.Classifier(epochs=5, random_state=0).fit(x, y, np.resize([1, 3], 30))
    assert np.array_equal(by_class.outputs(x), by_row.outputs(x))
    with pytest.raises(ValueError, match="class_weight names 'maybe'"):
        by_class.set_params(class_weight={"maybe": 2}).fit(x, y)
    with pytest.raises(ValueError, match="0 or more"):
        by_class.set_params(class_weight={labels[0]: -1}).fit(x, y)


def test_without_a_random_state_the_seed_comes_from_numpys_global_generator(monkeypatch):
    x = np.random.default_rng(0).normal(size=(30, 2))

    def two_fits():
        monkeypatch.setattr(np.random.mtrand, "_rand", np.random.RandomState(7))
        return [rp.Regressor(epochs=2).fit(x, x[:, 0]).predict(x) for _ in range(2)]

    first, second = two_fits()
    assert not np.array_equal(first, second)
    assert np.array_equal(two_fits(), [first, second])


def test_n_jobs_follows_joblibs_setting_and_changes_no_answer(monkeypatch):
    x, threads, train = np.random.default_rng(0).normal(size=(60, 2)), set(), Block.train
    monkeypatch.setattr(Block, "train", lambda *given: threads.add(threading.get_ident()) or train(*given))
    with joblib.parallel_config(n_jobs=1):
        alone = rp.Regressor(epochs=2, random_state=0).fit(x, x[:, 0])
    assert threads == {threading.get_ident()}
    assert np.array_equal(rp.Regressor(epochs=2, random_state=0, n_jobs=2).fit(x, x[:, 0]).predict(x), alone.predict(x))
    assert len(threads) > 1
