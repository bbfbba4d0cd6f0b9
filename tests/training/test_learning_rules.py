"""Feedback, a user's own rule, and the rates, penalties and clipping, each against a loop written out here."""

import copy

import pytest
import torch
from torch import nn

import retroprop as rp

WAYS = [("delta", "kernel"), ("delta", "matrix"), ("autograd", "compiled"), ("autograd", "eager")]
each_way = pytest.mark.parametrize(("method", "engine"), WAYS)
GENERATOR = torch.Generator().manual_seed(0)
X, Y = (torch.randn(14, size, generator=GENERATOR, dtype=torch.float64) for size in (5, 3))


def new_net(**options):
    return rp.MLP([5, 7, 2, 3], activation="tanh", seed=1, dtype=torch.float64, **options)


def assert_same_weights(net, other):
    for ours, theirs in zip(net.parameters(), other.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)


@each_way
@pytest.mark.parametrize("feedback", ["random", "direct", "sign"])
@pytest.mark.parametrize("batch", [1, 4])
def test_feedback_follows_its_equations(method, engine, feedback, batch):
    net, plain = new_net(), new_net().requires_grad_(False)
    b1, b2, _ = (layer.feedback for layer in rp.signals(net, X, Y, feedback=feedback, shuffle_seed=5))
    options = {"lr": 0.05, "epochs": 3, "batch_size": batch, "shuffle": False, "shuffle_seed": 5}
    rp.train(net, X, Y, feedback=feedback, method=method, engine=engine, **options)
    first, second, last = plain.layers
    for x, y in list(zip(X.split(batch), Y.split(batch), strict=True)) * 3:
        a1 = first(x).tanh()
        a2 = second(a1).tanh()
        d3 = last(a2) - y
        d2 = d3 @ (last.weight.sign() if feedback == "sign" else b2) * (1 - a2**2)
        d1 = (d3 @ b1 if feedback == "direct" else d2 @ (second.weight.sign() if feedback == "sign" else b1)) * (
            1 - a1**2
        )
        for layer, a, d in ((first, x, d1), (second, a1, d2), (last, a2, d3)):
            layer.weight -= 0.05 * d.T @ a / len(x)
            layer.bias -= 0.05 * d.mean(0)
    assert_same_weights(net, plain)


@pytest.mark.parametrize("feedback", ["exact", "random", "direct", "sign"])
def test_both_ways_give_the_same_signals(feedback):
    by_delta, by_autograd = (rp.signals(new_net(), X, Y, feedback=feedback, method=m) for m in ("delta", "autograd"))
    for ours, theirs in zip(by_delta, by_autograd, strict=True):
        torch.testing.assert_close(ours[:6], theirs[:6], rtol=1e-12, atol=1e-14)
    gradient = rp.gradients(new_net(), X, Y)["layers.0.weight"]
    assert torch.allclose(by_delta[0].deltas.T @ X / len(X), gradient) == (feedback == "exact")


def test_feedback_matrices_follow_the_seed_and_differ_from_the_weights():
    first, again, other = (
        rp.signals(new_net(), X, Y, feedback="random", shuffle_seed=s)[0].feedback for s in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.allclose(first, other)
    start = torch.cat([part.flatten() for part in new_net().parameters()])[: first.numel()]
    assert not torch.equal(first.flatten().sign(), start.sign())


def oja(layers, y):
    return [(layer.outputs**2).sum(0)[:, None] * layer.weight - layer.outputs.T @ layer.inputs for layer in layers]


@each_way
@pytest.mark.parametrize("batch", [1, 20])
def test_ojas_rule_finds_the_first_principal_component(method, engine, batch):
    x = torch.randn(60, 4, generator=torch.Generator().manual_seed(2), dtype=torch.float64) * torch.tensor([1, 3, 1, 1])
    net = rp.MLP([4, 1], output="identity", bias=False, seed=0, dtype=torch.float64)
    options = {"lr": 0.0005 * batch, "epochs": 30, "batch_size": batch, "method": method, "engine": engine}
    rp.train(net, x, torch.zeros(60), learning_rule=oja, **options)
    component = torch.linalg.eigh(x.T @ x)[1][:, -1]
    assert abs(net.layers[0].weight[0] @ component).item() == pytest.approx(1, abs=0.01)


@each_way
def test_the_delta_rule_as_a_users_rule_trains_as_the_built_in_one(method, engine):
    def by_hand(layers, y):
        return [(layer.deltas.T @ layer.inputs, layer.deltas.sum(0)) for layer in layers]

    nets, options = [new_net(), new_net()], {"epochs": 3, "batch_size": 4, "optimizer": "adam", "feedback": "random"}
    rp.train(nets[0], X, Y, learning_rule=by_hand, method=method, engine=engine, **options)
    rp.train(nets[1], X, Y, **options)
    assert_same_weights(*nets)


def node_perturbation(layers, y):
    noises, a = [0.001 * torch.randn_like(layer.sums) for layer in layers], layers[0].inputs
    for layer, noise in zip(layers, noises, strict=True):
        a = layer.activation(a @ layer.weight.T + layer.bias + noise)
    change = 0.5 * ((a - y) ** 2 - (layers[-1].outputs - y) ** 2).sum(1, keepdim=True) / 0.001**2
    return [((change * n).T @ layer.inputs, (change * n).sum(0)) for layer, n in zip(layers, noises, strict=True)]


def test_node_perturbation_compiles_learns_and_draws_the_same_noise_in_each_engine():
    stream, nets = torch.get_rng_state(), [new_net(), new_net()]
    for net, engine in zip(nets, ("kernel", "matrix"), strict=True):
        rp.train(net, X, Y, learning_rule=node_perturbation, lr=0.002, epochs=2, engine=engine)
    torch.testing.assert_close(*(net.state_dict() for net in nets), rtol=1e-7, atol=1e-9)
    before, after = (rp.train(nets[0], X, Y, learning_rule=node_perturbation, lr=0.002, epochs=n) for n in (0, 2000))
    assert after.loss < 0.6 * before.loss and torch.equal(stream, torch.get_rng_state())


def test_a_rule_may_leave_layers_alone_and_sees_a_changed_variable():
    strength = torch.ones((), dtype=torch.float64)

    def last_only(layers, y):
        return [None, None, strength * layers[-1].deltas.T @ layers[-1].inputs]

    net = new_net()
    rp.train(net, X, Y, learning_rule=last_only, weight_decay=0.1, epochs=1)
    moved = [not torch.equal(a, b) for a, b in zip(net.parameters(), new_net().parameters(), strict=True)]
    assert moved == [False] * 4 + [True, False]
    strength.zero_()
    rp.train(net := new_net(), X, Y, learning_rule=last_only, epochs=1)
    assert_same_weights(net, new_net())


def test_a_run_with_a_rule_and_rates_is_saved_and_resumed(tmp_path):
    options = {"learning_rule": oja, "lr": {"": 0.01, "layers.1": 0.001}, "l1": {"layers.0": 0.1}, "feedback": "sign"}
    rp.save(rp.train(new_net(), X, Y, epochs=2, **options), tmp_path / "run")
    loaded = rp.load(tmp_path / "run", formulas=[oja])
    rp.train(loaded.net, X, Y, resume=loaded, epochs=3)
    assert_same_weights(loaded.net, rp.train(new_net(), X, Y, epochs=5, **options).net)


def test_a_nameless_rule_and_schedule_are_told_apart_in_a_file(tmp_path):
    own = {"learning_rule": lambda layers, y: oja(layers, y), "schedule": lambda epoch: 0.5}
    rp.save(rp.train(new_net(), X, Y, epochs=1, lr=0.001, **own), tmp_path / "run")
    recipe = rp.load(tmp_path / "run", formulas=list(own.values())).recipe
    assert (recipe.learning_rule, recipe.schedule) == tuple(own.values())
    with pytest.raises(ValueError, match="your own learning rule"):
        rp.load(tmp_path / "run", formulas=[own["schedule"]])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = new_net().layers

    def forward(self, x):
        return self.layers[2](self.layers[1](self.layers[0](x).tanh())) + x[:, :3]


@each_way
@pytest.mark.parametrize("build", [new_net, Residual])
@pytest.mark.parametrize(("optimizer", "batch"), [("sgd", 1), ("adam", 4)])
def test_rates_l1_and_clipping_match_torch(method, engine, build, optimizer, batch):
    net = build()
    net.layers[1].bias.requires_grad_(False)
    plain = copy.deepcopy(net)
    rates = {"layers.0": 0.05, "layers.1": 0.0, "layers.2": 0.01, "layers.2.bias": 0.02}
    options = {"l1": 0.01, "clip_norm": 2.0, "epochs": 2, "batch_size": batch, "shuffle": False}
    rp.train(net, X, Y, lr=rates, optimizer=optimizer, method=method, engine=engine, **options)
    trained = {name: part for name, part in plain.named_parameters() if part.requires_grad}
    groups = [{"params": [part], "lr": rates.get(name, rates[name[:8]])} for name, part in trained.items()]
    stepper, norms = (torch.optim.SGD if optimizer == "sgd" else torch.optim.Adam)(groups), []
    for x, y in list(zip(X.split(batch), Y.split(batch), strict=True)) * 2:
        stepper.zero_grad()
        (0.5 * ((plain(x) - y) ** 2).sum(1).mean() + 0.01 * sum(p.abs().sum() for p in trained.values())).backward()
        norms.append(nn.utils.clip_grad_norm_(trained.values(), 2.0))
        stepper.step()
    assert max(norms) > 2
    assert_same_weights(net, plain)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lr": {"layers.0": 0.1}}, "no rate for 'layers.1.weight'"),
        ({"lr": {"": 0.1, "layer.0": 0.1}}, "lr names 'layer.0'"),
        ({"lr": {"": -1}}, "0 or more"),
        ({"l1": -1}, "l1 must be"),
        ({"clip_norm": 0}, "clip_norm must be"),
        ({"feedback": "backward"}, "feedback is one of"),
        ({"feedback": "random", "optimizer": "lm"}, "takes no feedback"),
        ({"feedback": "random", "loss": nn.MSELoss()}, "takes a named loss"),
        ({"learning_rule": lambda layers: layers}, r"function of \(layers, y\)"),
        ({"learning_rule": lambda layers, y: [None]}, "each of 3 layers"),
        (
            {"learning_rule": lambda layers, y: [layer.weight.T for layer in layers]},
            r"must be a tensor of shape \(7, 5\)",
        ),
        ({"learning_rule": oja, "row_weights": torch.arange(14)}, "cannot be weighted"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        rp.train(new_net(), X, Y, epochs=1, **options)


def test_feedback_refuses_a_module_with_its_own_forward():
    with pytest.raises(ValueError, match="plain stack of dense layers"):
        rp.train(Residual(), X, Y, feedback="random")
