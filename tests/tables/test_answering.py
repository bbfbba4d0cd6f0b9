from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

import retroprop as rp
from retroprop.tables.estimators.encoding import Encoding
from retroprop.tables.estimators.gates import Gated
from retroprop.tables.estimators.preparation import Parsed

X = np.random.default_rng(0).normal(size=(5000, 4))
Y = X[:, 0] * X[:, 1]


def in_eager_torch(model, x):
    net = model.net_.double()
    return net(model.inputs(x)).detach().numpy()


def lone(**options):
    return rp.Regressor(epochs=2, members=2, early_stopping=False, random_state=0, **options).fit(X, Y)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", [rp.Regressor, rp.Classifier])
def test_the_kernel_answers_as_torch_does_whatever_rows_stand_beside(kind):
    model = kind(epochs=5, members=2, random_state=0).fit(X[:300], Y[:300] > 0)
    outputs = model.outputs(X)
    with ThreadPoolExecutor(3) as threads:
        parts = list(threads.map(model.outputs, np.split(X, [1, 3, 52, 2500])))
    assert np.array_equal(np.concatenate(parts), outputs)
    assert outputs == pytest.approx(in_eager_torch(model, X), abs=1e-12)


@pytest.mark.parametrize(
    "edit",
    [
        lambda net: net.layers[1].weight.data.mul_(2),
        lambda net: setattr(net.layers[2], "bias", torch.nn.Parameter(torch.ones(1))),
        lambda net: prune.l1_unstructured(net.layers[0], "weight", 0.5),
    ],
    ids=["in place", "replaced", "pruned"],
)
def test_predict_follows_an_edit_of_the_net(edit):
    before = (model := lone()).outputs(X)
    edit(model.net_.members[1])
    after = model.outputs(X)
    assert np.abs(after - before).max() > 0.01
    assert after == pytest.approx(model.net_(model.inputs(X)).detach().numpy(), abs=1e-5)  # which is float32


def test_an_activation_that_cannot_be_compiled_runs_in_eager_torch():
    model = lone()
    net = model.net_.members[0]
    net.activations = (
        rp.Activation(lambda s: s.cumsum(-1).tanh(), lambda s, a: a, name="running"),
        *net.activations[1:],
    )
    with pytest.warns(RuntimeWarning, match="predict is not compiled"):
        outputs = model.outputs(X)
    assert outputs == pytest.approx(in_eager_torch(model, X), abs=1e-12)


def test_predict_warns_of_rows_outside_the_training_range(tmp_path):
    rp.save(lone(), tmp_path / "model")
    for rows in (1, 20_000):
        with pytest.warns(UserWarning, match="Column 2: .* outside the training range"):
            rp.load(tmp_path / "model").predict(np.tile([0, 0, 9, 0], (rows, 1)))


def test_folding_the_gates_changes_no_answer():
    gated = Gated(rp.MLP([4, 3, 1], seed=0), np.array([0, 1, 1, 300]), np.array([1, 1, 0.3, 0.3]))
    gated.column_gates.data[:2], gated.input_gates.data = torch.tensor([0.1, -2]), torch.tensor([1, 2, 3, 4.0])
    x = torch.from_numpy(X).float()
    expected = gated(x)
    torch.testing.assert_close(gated.folded()(x), expected)


@pytest.mark.parametrize("step", [0, 1, 2])
def test_thinned_ramps_are_sums_of_the_finer_ones(step):
    numbers = np.c_[X[:, :2], X[:, 2].round(), X[:, 3] > 0, X[:, 3].round().clip(-1, 1)]
    fine, codes = Encoding.fit(numbers, []), np.empty((len(X), 0), int)
    fine_inputs, inputs = (Parsed(own, numbers, codes).inputs(float) for own in (fine, fine.thinned(step)))
    places, factors = fine.parts_of(fine.thinned(step))
    assert fine_inputs * factors @ (places[:, None] == np.arange(inputs.shape[1])) == pytest.approx(inputs)
