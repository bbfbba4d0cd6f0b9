"""A user's own module, through train, compare, sweep, TensorBoard, checkpoints and files."""

import copy
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import retroprop as rp
from retroprop import checksummed
from tests.support import events, rows

pytestmark = pytest.mark.filterwarnings("ignore:.*engine runs it")
X, Y = rows([3, 2], 10)
HELD_OUT = rows([3, 2], 5, seed=1)
RECIPE = {"batch_size": 5, "epochs": 3}


class Residual(nn.Module):
    def __init__(self, width=4, dropout=0.0, gain=1.0):
        super().__init__()
        self.first, self.last = nn.Linear(3, width).double(), nn.Linear(width, 2).double()
        self.drop, self.gain = nn.Dropout(dropout), gain

    def forward(self, x):
        h = self.first(x)
        return self.last(h + self.gain * self.drop(h.tanh()))


class Projected(nn.Module):
    """Its seed decides a tensor that is neither a parameter nor a buffer."""

    def __init__(self):
        super().__init__()
        self.projection, self.last = torch.randn(3, 4).double(), nn.Linear(4, 2).double()

    def forward(self, x):
        return self.last((x @ self.projection).tanh())


class Centred(Residual):
    """Its forward changes a buffer, so it runs eagerly."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3).double())

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return super().forward(x - self.mean)


class Noisy(Residual):
    def forward(self, x):
        return super().forward(x + 0.1 * torch.randn_like(x) if self.training else x)


def dropping():
    return Residual(dropout=0.3)


def normed():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).double()


def dense(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(3, 4), activation(), nn.Linear(4, 2)).double()


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)).double()
    net[2].weight = net[0].weight
    return net


def pruned():
    net = dense()
    prune.l1_unstructured(net[0], "weight", amount=4)
    return net


def built(build, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return build()


ONE = built(Residual)


def way(build):
    return "autograd" if build is normed else "delta"


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


def eval_loss(net, x, y):
    with torch.no_grad():
        return 0.5 * ((copy.deepcopy(net).eval()(x) - y) ** 2).sum(1).mean().item()


@pytest.mark.parametrize(
    ("build", "method"), [*product([Residual, Centred], ["delta", "autograd"]), (normed, "autograd")]
)
def test_training_with_validation_equals_a_plain_loop(build, method):
    net, plain, expected = built(build), built(build), []
    run = rp.train(net, X, Y, method=method, shuffle=False, validation=HELD_OUT, **RECIPE)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(3):
        for x, y in zip(X.split(5), Y.split(5), strict=True):
            optimizer.zero_grad()
            (0.5 * ((plain(x) - y) ** 2).sum(1).mean()).backward()
            optimizer.step()
        expected.append(eval_loss(plain, *HELD_OUT))
    assert_same(net, plain, 1e-12)
    assert run.validation_losses == pytest.approx(expected, rel=1e-12)
    assert run.loss == pytest.approx(eval_loss(plain, X, Y), rel=1e-12) and net.training


@pytest.mark.parametrize("build", [dropping, normed])
def test_patience_restores_the_best_weights_and_buffers(build):
    net, seen, validation = built(build), {}, (X, -Y)

    def remember(run):
        seen[run.epochs] = copy.deepcopy(run.net)

    run = rp.train(net, X, Y, method=way(build), batch_size=5, validation=validation, patience=3, callback=remember)
    assert run.status == "stopped" and run.epochs == run.best_epoch + 3
    assert_same(net, seen[run.best_epoch])
    assert run.validation_loss == pytest.approx(eval_loss(net, *validation), rel=1e-12)


def test_a_callbacks_edits_hold():
    def edit(run):
        run.net.gain = 2.0
        run.net.first.bias.requires_grad_(False)
        return run.epochs == 2

    net, expected = built(Residual), built(Residual)
    assert rp.train(net, X, Y, shuffle=False, callback=edit, **RECIPE).status == "stopped"
    for _ in range(2):
        edit(rp.train(expected, X, Y, shuffle=False, batch_size=5, epochs=1, engine="matrix"))
    assert_same(net, expected, 1e-12)


@pytest.mark.parametrize("build", [dropping, Centred])
def test_compare_finds_no_gap_and_leaves_the_module_alone(build):
    net = built(build)
    both = rp.compare(net, X, Y, validation=HELD_OUT, **RECIPE)
    assert both.gradient_gap < 1e-10 and both.weight_gap < 1e-10
    assert both.delta.loss != eval_loss(net, X, Y)
    assert_same(net, built(build))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "engine"),
    [(dropping, "kernel"), (dense, "kernel"), (pruned, "kernel"), (Projected, "kernel"), (normed, "eager")],
)
def test_a_member_equals_its_module_trained_alone(build, engine):
    before, options = torch.get_rng_state(), {"method": way(build), "validation": HELD_OUT, **RECIPE}
    result = rp.sweep(build, X, Y, seeds=[3, 7], lr=[0.05, 0.1], **options)
    assert result.engine == engine
    for member in (1, 2):
        row = result.table.loc[member]
        alone = built(build, int(row.seed))
        run = rp.train(alone, X, Y, lr=row.lr, shuffle_seed=row.shuffle_seed, **options)
        assert_same(result.net(member), alone, 1e-12)
        assert (row.loss, row.validation_loss) == pytest.approx((run.loss, run.validation_loss), rel=1e-12)
    assert torch.equal(before, torch.get_rng_state())


def test_a_members_random_draws_go_on_from_its_seed():
    before = torch.get_rng_state()
    result = rp.sweep(Noisy, X, Y, seeds=[3, 7], **RECIPE)
    assert torch.equal(before, torch.get_rng_state())
    alone = built(lambda: rp.train(Noisy(), X, Y, shuffle_seed=7, **RECIPE).net, 7)
    assert_same(result.net(1), alone, 1e-12)


def test_a_function_that_ignores_the_seed_is_warned_of():
    with pytest.warns(RuntimeWarning, match="different modules after the same torch.manual_seed"):
        rp.sweep(lambda: rp.MLP([3, 2]), X, Y, epochs=0)
    result = rp.sweep(lambda: rp.MLP([3, 2], seed=torch.initial_seed()), X, Y, seeds=[4], epochs=0)
    assert_same(result.net(0), rp.MLP([3, 2], seed=4))


def test_the_best_members_come_back_as_modules():
    result = rp.sweep(dropping, X, Y, seeds=range(4), **RECIPE)
    best = result.best(2)
    nets = [result.net(member).eval() for member in best.index]
    assert [type(net) for net in nets] == [Residual] * 2
    assert [eval_loss(net, X, Y) for net in nets] == pytest.approx(list(best.loss), rel=1e-12)
    torch.testing.assert_close(result.ensemble(2).eval()(X), (nets[0](X) + nets[1](X)) / 2)


def test_the_table_tells_functions_apart():
    def wide():
        return Residual(6)

    result = rp.sweep([Residual, wide, lambda: Residual(5)], X, Y, engine="matrix", **RECIPE)
    assert result.axes == ["layers"] and list(result.table.layers) == ["Residual #1", "wide", "Residual #2"]


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (ONE, {}, "pass a function that builds the module"),
        (lambda: 3, {}, "must return an nn.Module, not int"),
        (lambda one=ONE: one, {}, "must build a new module at each call"),
        (nn.Linear, {}, "takes no arguments"),
        (Residual, {"init_scale": 2}, "init and init_scale do not apply"),
        (Residual, {"activation": "tanh"}, "brings its own activations"),
        (lambda: Residual(torch.initial_seed() + 1), {"seeds": [0, 1]}, "seed 1 has other parameters"),
        (normed, {"validation_masks": np.arange(10) < 3}, "rows affect each other"),
    ],
)
def test_a_sweep_refuses_by_the_cause(net, options, message):
    before = torch.get_rng_state()
    with pytest.raises(ValueError, match=message):
        rp.sweep(net, X, Y, **options, **RECIPE)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("build", [dropping, Centred])
def test_a_folder_resumes_without_training(build, tmp_path, monkeypatch):
    first = rp.sweep(build, X, Y, seeds=range(3), folder=tmp_path, **RECIPE)
    monkeypatch.delattr("retroprop.training.sweeps.blocks.Block.train")
    again = rp.sweep(build, X, Y, seeds=range(3), folder=tmp_path, **RECIPE)
    assert again.table.equals(first.table)
    assert_same(again.net(2), first.net(2))


@pytest.mark.parametrize("change", [{"gain": 2.0}, {"dropout": 0.2}, {"width": 5}])
def test_a_folder_knows_a_changed_module(change, tmp_path):
    options = {"seeds": range(2), "folder": tmp_path, "engine": "matrix", **RECIPE}
    rp.sweep(lambda: Residual(dropout=0.3), X, Y, **options)
    with pytest.raises(ValueError, match="holds a different sweep"):
        rp.sweep(lambda: Residual(**{"dropout": 0.3} | change), X, Y, **options)


@pytest.mark.parametrize("build", [dropping, normed])
def test_logging_changes_nothing(build, tmp_path):
    logged, quiet = built(build), built(build)
    run = rp.train(logged, X, Y, method=way(build), validation=HELD_OUT, log_dir=tmp_path, **RECIPE)
    rp.train(quiet, X, Y, method=way(build), validation=HELD_OUT, **RECIPE)
    assert_same(logged, quiet)
    log = events(run.log_dir)
    assert log.Scalars("loss")[-1].value == pytest.approx(run.loss)
    for name, parameter in logged.named_parameters():
        assert log.Scalars(f"weight_norm/{name}")[-1].value == pytest.approx(parameter.norm().item())
        assert sum(tag.startswith(f"gradients/{name}[") for tag in log.Tags()["scalars"]) == parameter.numel()
    assert not [note for note in run.notes if "logging" in note]


def test_a_sweep_is_logged(tmp_path):
    result = rp.sweep(dropping, X, Y, seeds=range(3), log_dir=tmp_path, **RECIPE)
    assert events(result.log_dir / "best-1").Scalars("loss")[-1].value == pytest.approx(result.table.loss.min())


@pytest.mark.parametrize("build", [dropping, normed, Centred, pruned])
def test_a_checkpoint_resumes_bit_for_bit(build, tmp_path):
    path, options = tmp_path / "run.safetensors", {"method": way(build), "optimizer": "adam", "batch_size": 5}
    whole = rp.train(built(build), X, Y, epochs=4, **options)
    rp.save(rp.train(built(build), X, Y, epochs=2, **options), path)
    run = rp.load(path, module=built(build, seed=1))
    resumed = rp.train(run.net, X, Y, epochs=2, resume=run)
    assert (resumed.losses == whole.losses).all()
    assert_same(resumed.net, whole.net)


def test_a_checkpoint_takes_its_loss_function_again(tmp_path):
    path, options = tmp_path / "run.safetensors", {"loss": nn.L1Loss(), "batch_size": 5, "engine": "matrix"}
    whole = rp.train(built(Residual), X, Y, epochs=4, **options)
    rp.save(rp.train(built(Residual), X, Y, epochs=2, **options), path)
    module = built(Residual, seed=1)
    with pytest.raises(ValueError, match="your own loss 'L1Loss"):
        rp.load(path, module=module)
    assert_same(module, built(Residual, seed=1))
    run = rp.load(path, module=module, formulas=[nn.L1Loss()])
    assert_same(rp.train(module, X, Y, epochs=2, resume=run).net, whole.net)


@pytest.mark.parametrize("build", [Residual, normed, dense, tied, pruned])
def test_a_file_fills_the_module_that_it_is_given(build, tmp_path):
    net, module = built(build), built(build, seed=1)
    net(X)  # moves a batch norm's statistics
    next(net.parameters()).requires_grad_(False)
    rp.save(net, path := tmp_path / "net.safetensors")
    assert rp.load(path, module=module) is module
    assert [part.requires_grad for part in module.parameters()] == [part.requires_grad for part in net.parameters()]
    assert_same(module, net)
    assert build is not pruned or torch.equal(module[0].weight, net[0].weight)


def test_a_file_holds_only_a_name_and_tensors(tmp_path):
    rp.save(net := built(Residual), path := tmp_path / "net.safetensors")
    header, tensors = checksummed.read(path)
    assert header["net"] == {"module": "Residual", "frozen": []}
    assert set(tensors) == {f"module.{name}" for name in net.state_dict()}


def test_an_ensemble_loads_from_one_module(tmp_path):
    ensemble = rp.Ensemble([built(Residual, seed) for seed in range(2)])
    rp.save(ensemble, path := tmp_path / "ensemble.safetensors")
    assert torch.equal(rp.load(path, module=built(Residual, 5))(X), ensemble(X))


@pytest.mark.parametrize(
    ("saved", "module", "message"),
    [
        (Residual, None, r"your own Residual; pass one in: rp.load\(path, module="),
        (Residual, Residual, "module= takes an nn.Module"),
        (Residual, built(lambda: Residual(5)), r"'first.bias' is \(4,\) .* in the file, and \(5,\)"),
        (Residual, built(Residual).float(), "float64 in the file, and .*float32"),
        (Residual, built(normed), "in the file, and missing in this Sequential"),
        (dense, built(lambda: dense(nn.ReLU)), "its activations are tanh, identity"),
        (dense, built(Residual, seed=1), "it holds a plain net"),
    ],
)
def test_a_missing_or_wrong_module_is_refused(saved, module, message, tmp_path):
    rp.save(built(saved), path := tmp_path / "net.safetensors")
    before = copy.deepcopy(module)
    with pytest.raises(ValueError, match=message):
        rp.load(path, module=module)
    if isinstance(module, nn.Module):
        assert_same(module, before)
