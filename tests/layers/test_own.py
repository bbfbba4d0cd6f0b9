"""`rp.Layer` is checked, compiled and swept like the built-in layers."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import retroprop as rp
from tests.layers.cases import assert_same, built, glue, plain_gradients, plain_loop, twin


class Bend(rp.Layer):
    """a = arctan(gain·x). The delta way has no rule of its own for arctan."""

    def __init__(self, size=4, of_input=1.0, of_gain=1.0):
        super().__init__()
        self.gain, self.slips = nn.Parameter(torch.rand(size) + 0.5), (of_input, of_gain)

    def forward(self, x):
        return torch.atan(x * self.gain)

    def backward(self, error, output, x):
        delta = error / (1 + (x * self.gain) ** 2)
        return self.slips[0] * delta * self.gain, {"gain": self.slips[1] * (delta * x).sum(0)}


class Product(rp.Layer):
    def forward(self, x, y, power=1):
        return x * y**power

    def backward(self, error, output, x, y, power=1):
        return error * y**power, error * x * power * y ** (power - 1)


class Wrapping(rp.Layer):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 2)

    def forward(self, x):
        return self.dense(x)

    def backward(self, error, output, x):
        return error @ self.dense.weight, {"dense.weight": error.T @ x, "dense.bias": error.sum(0)}


class Shifted(Bend):
    def forward(self, x):
        return super().forward(x) + 1


def pruned_inside():
    prune.l1_unstructured((part := Wrapping()).dense, "weight", 0.4)
    return part


def around(part, call=lambda h, part: part(h)):
    return glue(call, part, shape=(4,))


def stack(**slips):
    net = nn.Sequential(OrderedDict(first=nn.Linear(3, 4), good=Bend(), bad=Bend(**slips), last=nn.Linear(4, 2)))
    net.shape = (3,)
    return net


LAYERS = {
    "in a stack": stack,
    "used twice": around(Bend, lambda h, part: part(part(h)) + h),
    "of two inputs": around(Product, lambda h, part: part(h, h.sin(), power=2)),
    "with an input by name": around(Product, lambda h, part: part(h, y=h.sin())),
    "with a layer inside": around(Wrapping),
    "with a pruned layer inside": around(pruned_inside),
    "pruned": around(lambda: prune.l1_unstructured(Bend(), "gain", 0.5)),
    "with a frozen parameter": around(lambda: Bend().requires_grad_(False)),
    "inherited": around(Shifted),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_right_backward_gives_plain_torchs_gradients_and_passes_the_check(name):
    net, x, y = built(LAYERS[name])
    assert_same(rp.gradients(net, x, y), plain_gradients(net, x, y))
    assert rp.check_gradients(net, x, y).verdict == "pass"


@pytest.mark.parametrize(("slip", "named"), [("of_input", "input 0"), ("of_gain", "'gain'")])
def test_the_checker_names_the_layer_whose_backward_is_wrong(slip, named):
    report = rp.check_gradients(*built(lambda: stack(**{slip: 1.0005})))
    assert report.verdict == "fail"
    assert "the layer 'bad', a Bend" in report.culprit and named in report.culprit


@pytest.mark.parametrize("method", ["delta", "autograd"])
def test_it_is_compiled_and_only_the_delta_way_uses_its_backward(method):
    for slip in (1, 2):  # the second must not be given the code of the first
        net, x, y = built(lambda slip=slip: stack(of_input=slip))
        expected, _ = plain_loop(net, x, y, epochs=2, batch=2)
        run = rp.train(net, x, y, method=method, epochs=2, batch_size=2, lr=0.05, shuffle=False)
        assert run.engine in ("kernel", "compiled")
        gap = (net.first.weight - expected.first.weight).abs().max()
        assert gap > 1e-4 if (method, slip) == ("delta", 2) else gap < 1e-10


def test_it_is_swept():
    _, x, y = built(stack)
    result = rp.sweep(lambda: stack().double(), x, y, seeds=range(3), epochs=2, lr=0.05, shuffle=False)
    assert result.engine == "kernel"
    for seed in range(3):
        expected, _ = plain_loop(built(stack, seed=seed)[0], x, y, epochs=2)
        assert_same(result.net(seed).state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda self, e, a, x: None, "Bend.backward returned nothing"),
        (lambda self, e, a, x: e, r"Bend.backward must return .*\['gain'\]"),
        (lambda self, e, a, x: (e, {"gain": e}), r"Bend.backward returned shape \(\d, 4\) for 'gain'"),
        (lambda self, e, a, x: (e, {"gain": 0.0}), "Bend.backward returned a float for 'gain'"),
        (lambda self, e, a, x: (None, {"gain": e.sum(0)}), "Bend.backward returned no error for input 0"),
        (rp.Layer.backward, "Bend needs backward"),
    ],
)
def test_a_backward_of_the_wrong_form_is_explained(backward, message, monkeypatch):
    net, x, y = built(around(Bend))
    monkeypatch.setattr(Bend, "backward", backward)
    for call in (rp.gradients, rp.train):
        with pytest.raises((ValueError, NotImplementedError), match=message):
            call(twin(net), x, y)
    assert_same(rp.gradients(net, x, y, method="autograd"), plain_gradients(net, x, y))
