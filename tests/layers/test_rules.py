"""Each hand-derived backward gives what plain torch's autograd gives, and a slip in any of them is caught."""

from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import retroprop as rp
from retroprop.layers import dropout, normalisation
from retroprop.layers.rules import BACKWARD
from tests.layers.cases import CASES, assert_same, built, glue, layer, plain_gradients

RULES = [(name, place) for name, rules in BACKWARD.items() for place, rule in enumerate(rules) if rule]


@pytest.mark.parametrize("name", CASES)
def test_both_ways_give_plain_torchs_gradients(name, monkeypatch):
    net, x, y = built(CASES[name])
    expected = plain_gradients(net, x, y)
    assert all(part.abs().max() > 1e-4 for part in list(expected.values())[:1])
    with monkeypatch.context() as patch:
        patch.setattr(torch.autograd, "grad", None)
        patch.setattr(torch.autograd, "backward", None)
        assert_same(rp.gradients(net, x, y), expected)
    for rule in list(BACKWARD):
        monkeypatch.delitem(BACKWARD, rule)
    assert_same(rp.gradients(net, x, y, method="autograd"), expected)


def shares(y):
    return y.softmax(1)


def classes(y):
    return y.argmax(1)


WEIGHTS = torch.tensor([0.5, 1, 2, 3], dtype=torch.float64)
LOSSES = {
    "MSELoss": (nn.MSELoss(), torch.clone),
    "summed MSELoss": (nn.MSELoss(reduction="sum"), torch.clone),
    "mse_loss": (F.mse_loss, torch.clone),
    "L1Loss": (nn.L1Loss(), torch.clone),
    "HuberLoss": (nn.HuberLoss(delta=0.7), torch.clone),
    "SmoothL1Loss": (nn.SmoothL1Loss(beta=0.6), torch.clone),
    "BCELoss": (lambda a, y: nn.BCELoss(WEIGHTS)(a.sigmoid(), y), shares),
    "BCEWithLogitsLoss": (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), shares),
    "CrossEntropyLoss": (nn.CrossEntropyLoss(), classes),
    "CrossEntropyLoss with options": (nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, label_smoothing=0.1), classes),
    "CrossEntropyLoss of shares": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), shares),
    "NLLLoss": (lambda a, y: nn.NLLLoss(WEIGHTS)(a.log_softmax(1), y), classes),
    "KLDivLoss": (lambda a, y: F.kl_div(a.log_softmax(1), y, reduction="batchmean"), shares),
    "PoissonNLLLoss": (nn.PoissonNLLLoss(), shares),
    "a cosine": (lambda a, y: 1 - F.cosine_similarity(a, y).mean(), torch.clone),
    "a user's own": (lambda a, y: torch.log1p((a - y) ** 2).mean() + 0.1 * a.std(), torch.clone),
}


@pytest.mark.parametrize("method", ["delta", "autograd"])
@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_gives_plain_torchs_gradients(name, method):
    (loss, targets), (net, x, y) = LOSSES[name], built(layer((3,), nn.Linear, 3, 4), rows=9)
    assert_same(rp.gradients(net, x, targets(y), loss=loss, method=method), plain_gradients(net, x, targets(y), loss))


@pytest.mark.parametrize("method", ["delta", "autograd"])
@pytest.mark.parametrize("dim", [1, 2, -1])
def test_cross_entropy_pairs_only_with_a_softmax_along_the_classes(dim, method):
    def loss(a, y):
        return -(y * (a.log_softmax(-1) if dim == 1 else a.log())).sum() / len(a)

    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Softmax(dim)).double()
        x, y = torch.randn(5, 2, 5).double(), torch.randn(5, 3, 4).double().softmax(-1)
    assert_same(rp.gradients(net, x, y, loss="cross_entropy", method=method), plain_gradients(net, x, y, loss))


def test_a_saturated_sigmoid_under_bce_loss_gives_plain_torchs_gradients():
    net, x, y = built(glue(lambda h: (40 * h).sigmoid()))
    y = (y > 0).double()
    assert_same(rp.gradients(net, x, y, loss=nn.BCELoss()), plain_gradients(net, x, y, nn.BCELoss()))


def with_rule(name, place, change):
    rules = list(BACKWARD[name])
    rules[place] = partial(change, rules[place])
    return tuple(rules)


def slipped(rule, *given, **named):
    return tree_map_only(
        torch.Tensor, lambda error: 1.0005 * error if error.any() else error + 5e-4, rule(*given, **named)
    )


@cache
def users():
    """For each rule, the cases that use it."""
    found = {key: [] for key in RULES}

    def noting(key, rule, *given, **named):
        found[key].append(case)
        return rule(*given, **named)

    with pytest.MonkeyPatch.context() as patch:
        for key in RULES:
            patch.setitem(BACKWARD, key[0], with_rule(*key, partial(noting, key)))
        for case, build in CASES.items():
            if case not in ("detached", "without an error"):  # finite differences contradict these
                rp.gradients(*built(build))
    return found


@cache
def passes(case):
    return rp.check_gradients(*built(CASES[case])).ok


@pytest.mark.slow
@pytest.mark.parametrize(("name", "place"), RULES)
def test_a_slip_in_any_rule_is_caught(name, place, monkeypatch):
    assert users()[name, place], "add a case that uses this rule"
    case = users()[name, place][0]
    assert passes(case)
    monkeypatch.setitem(BACKWARD, name, with_rule(name, place, slipped))
    assert rp.check_gradients(*built(CASES[case])).verdict == "fail"


@pytest.mark.parametrize(
    ("home", "rule", "build"),
    [
        (dropout, "dropped_backward", layer((4,), nn.Dropout, 0.3)),
        (normalisation, "standardised_backward", CASES["layer norm"]),
    ],
)
def test_a_slip_in_a_whole_layers_backward_is_caught(home, rule, build, monkeypatch):
    assert rp.check_gradients(*built(build)).verdict == "pass"
    monkeypatch.setattr(home, rule, partial(slipped, getattr(home, rule)))
    assert rp.check_gradients(*built(build)).verdict == "fail"


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, error):
        return 3 * error


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (torch.erfc, "erfc"),
        (lambda h: h.cumprod(1), "cumprod"),
        (lambda h: h.sort(1).values, "sort"),
        (lambda h: h.clamp(min=h.sin()), "clamp"),
        (lambda h: torch.fft.rfft(h).abs(), "fft"),
        (Doubled.apply, "torch.autograd.Function"),
    ],
)
def test_an_operation_without_a_rule_is_refused_by_name(function, named):
    net, x, y = built(glue(function))
    for call in (rp.gradients, rp.check_gradients, rp.train, partial(rp.train, engine="matrix")):
        with pytest.raises(ValueError, match=rf"{named}.*rp\.Layer.*autograd"):
            call(net, x, y)
    assert_same(rp.gradients(net, x, y, method="autograd"), plain_gradients(net, x, y))


def test_a_constant_that_changes_after_its_use_counts_as_it_was():
    def changing(h):
        scale = torch.full_like(h, 2)
        first = h * scale
        return first + h.sin() * scale.add_(1)

    net, x, y = built(glue(lambda h: h * 2 + h.sin() * 3))
    expected, net.function = plain_gradients(net, x, y), changing
    assert_same(rp.gradients(net, x, y), expected)


def test_an_operation_on_the_inputs_alone_needs_no_rule():
    net, x, y = built(glue(lambda h: h * torch.erfc(h.detach())))
    assert_same(rp.gradients(net, x, y), plain_gradients(net, x, y))


@pytest.mark.parametrize("method", ["delta", "autograd"])
@pytest.mark.parametrize("name", ["GRU", "conv2d", "tied embedding", "encoder layer", "pruned dense"])
def test_row_gradients_are_each_rows_own(name, method):
    net, x, y = built(CASES[name], rows=3)
    found = rp.row_gradients(net, x, y, method=method)
    for row in range(3):
        expected = plain_gradients(net, x[row : row + 1], y[row : row + 1])
        assert_same({key: part[row] for key, part in found.items()}, expected)


@pytest.mark.parametrize("name", ["batch norm", "over all rows"])
def test_rows_that_interact_have_no_gradients_of_their_own(name):
    with pytest.raises(ValueError, match="row"):
        rp.row_gradients(*built(CASES[name]), method="autograd")
