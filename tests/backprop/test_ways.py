import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import retroprop as rp
from retroprop.formulas.activations import ACTIVATIONS
from tests.support import ENGINES, flat, mlp, on, rows

METHODS = ["delta", "autograd"]
HIDDEN = [name for name in ACTIVATIONS.entries if name != "softmax"]
HEADS = [(name, loss) for name in ACTIVATIONS.entries for loss in ("squared", "huber")]
HEADS += [("sigmoid", "binary_cross_entropy"), ("softmax", "cross_entropy"), ("identity", "cross_entropy")]


def assert_agree(net, x, y, **options):
    by_delta, by_autograd = (rp.gradients(net, x, y, method=method, **options) for method in METHODS)
    assert list(by_delta) == list(by_autograd) == [name for name, _ in net.named_parameters()]
    for name, expected in by_autograd.items():
        assert expected.abs().max() > 0
        assert (by_delta[name] - expected).abs().max() <= 1e-10 * expected.abs().max()


@given(st.lists(st.integers(1, 12), min_size=2, max_size=7), st.integers(1, 40), st.integers(0, 10**6), st.booleans())
def test_both_ways_agree_on_generated_nets(sizes, count, seed, bias):
    assert_agree(mlp(sizes, seed, bias=bias), *rows(sizes, count, seed))


@given(st.lists(st.sampled_from(HIDDEN), min_size=1, max_size=3), st.sampled_from(HEADS), st.integers(0, 10**6))
def test_both_ways_agree_on_every_formula(hidden, head, seed):
    sizes = [4, *[16] * len(hidden), 8]
    x, y = rows(sizes, 20, seed)
    assert_agree(mlp(sizes, seed, activation=hidden, output=head[0]), x, y, loss=head[1], row_weights=y[:, 0])


@pytest.mark.parametrize("engine", ENGINES)
def test_mazurs_worked_step(engine):
    net, x, y = mlp([2, 2, 2]), [[0.05, 0.10]], [[0.01, 0.99]]
    start = [0.15, 0.20, 0.25, 0.30, 0.35, 0.35, 0.40, 0.45, 0.50, 0.55, 0.60, 0.60]
    torch.nn.utils.vector_to_parameters(torch.tensor(start, dtype=torch.float64), net.parameters())
    assert net(x).flatten().tolist() == pytest.approx([0.75136507, 0.772928465], abs=1e-9)
    run = rp.train(net, x, y, lr=0.5, epochs=1, **on(engine))
    assert (run.losses[0], run.loss) == pytest.approx((0.298371109, 0.280471447), abs=1e-9)
    after = [0.149780716, 0.19956143, 0.24975114, 0.29950229, 0.35891648, 0.408666186, 0.511301270, 0.561370121]
    assert flat(net)[[0, 1, 2, 3, 6, 7, 8, 9]].tolist() == pytest.approx(after, abs=5e-9)


@pytest.mark.parametrize("method", METHODS)
def test_the_books_1_2_1_derivative(method):
    net, a1 = mlp([1, 2, 1], init="book"), 0.7
    a2 = torch.sigmoid(torch.tensor(net.u(2, 1) + a1 * net.w(1, 1, 1), dtype=torch.float64)).item()
    a3 = net([[a1]]).item()
    expected = a3 * (1 - a3) * net.w(2, 1, 1) * a2 * (1 - a2) * a1
    assert rp.jacobian(net, [[a1]], method=method)["layers.0.weight"][0, 0, 0, 0] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_row_gradients_and_jacobians(method):
    net, (x, y) = mlp([3, 4, 2], activation="tanh", output="softmax"), rows([3, 2], 5)
    found = rp.row_gradients(net, x, y, method=method)
    for row in range(5):
        for name, expected in rp.gradients(net, x[row], y[row], method="autograd").items():
            torch.testing.assert_close(found[name][row], expected, rtol=1e-10, atol=1e-15)
    outputs = torch.func.jacrev(lambda p: torch.func.functional_call(net, p, x))(dict(net.named_parameters()))
    torch.testing.assert_close(rp.jacobian(net, x, method=method), outputs, rtol=1e-10, atol=1e-15)


@pytest.mark.parametrize("options", [on("kernel"), on("matrix"), {"optimizer": "lm"}])
def test_the_delta_way_never_calls_autograd(options, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", None)
    net, (x, y) = mlp([2, 4, 4, 1]), rp.datasets.xor()
    with pytest.raises(TypeError):
        rp.gradients(net, x, y, method="autograd")
    with torch.inference_mode():
        gradients = rp.gradients(net, x.clone(), y)
        assert rp.train(net, x, y, epochs=2, log_dir=tmp_path, **options).notes == []
    assert not any(g.is_inference() or g.requires_grad for g in gradients.values())
    assert all(parameter.grad is None for parameter in net.parameters())


def test_the_autograd_way_never_calls_a_slope(tmp_path):
    def forbidden(*_):
        raise AssertionError

    net = mlp([2, 3, 1], activation=rp.Activation(torch.tanh, forbidden))
    options = {"method": "autograd", "loss": rp.Loss(lambda a, y: (a - y) ** 2, forbidden)}
    with torch.no_grad():
        assert rp.gradients(net, *rp.datasets.xor(), **options)["layers.0.weight"].any()
        assert rp.train(net, *rp.datasets.xor(), epochs=2, log_dir=tmp_path, **options).notes == []
