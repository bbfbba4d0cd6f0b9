"""A user's formulas mean in a kernel what they mean in torch, or they run in torch and the run says why."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn import functional

import retroprop as rp
from retroprop.compiler import native
from retroprop.compiler.routine import Routine
from retroprop.formulas.activations import ACTIVATIONS
from tests.compiler.harness import forget_kernels
from tests.support import flat, gap, mlp, on, rows

PAIRS = pytest.mark.parametrize(("compiled", "eager"), [("kernel", "matrix"), ("compiled", "eager")])
X, Y = rows([3, 2], 8)


def trained(engine, /, activation="tanh", **options):
    return rp.train(mlp([3, 5, 2], activation=activation), X, Y, **{"epochs": 3, "lr": 0.05} | on(engine) | options)


@pytest.fixture
def built(monkeypatch, tmp_path):
    """One entry for each kernel that LLVM compiles."""
    forget_kernels(monkeypatch, tmp_path)
    texts, compile_text = [], native._object_code
    monkeypatch.setattr(native, "_object_code", lambda text: texts.append(text) or compile_text(text))
    return texts


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 7])
def test_every_built_in_activation(batch_size):
    hidden = [name for name in ACTIVATIONS.entries if name != "softmax"]
    sizes = [3, *[9] * len(hidden), 3]
    net = mlp(sizes, activation=hidden, output="softmax")
    both = rp.compare(net, *rows(sizes, 10), epochs=2, batch_size=batch_size, engine=["kernel", "compiled"])
    assert max(both.weight_gap, both.gradient_gap) < 1e-12


def test_a_slope_of_the_wrong_form_is_refused_at_once():
    with pytest.raises(TypeError, match=r"slope\(s, a\)"):
        rp.Activation(torch.tanh, lambda a: 1 - a * a)


FORMULAS = {
    "powers": lambda s: (s**3 + (s * s + 1) ** -2 + s.abs() ** 1.5 + (s.abs() + 1) ** 0.3 + 2**s + s**0) / 9,
    "choices": lambda s: s.where(s > 1, 0.5) + s.masked_fill(s < 0, 2) + torch.where((s > 0) & ~(s > 2), s, -s),
    "bounds": lambda s: torch.maximum(s, -2 * s) + torch.minimum(s, s * s) + s.clamp(max=1) + s.clamp_min(-1),
    "booleans": lambda s: (s > 0).to(s.dtype) * 3 + (s <= 1).type_as(s) + torch.lerp(s, s * s, 0.3) + s.add(s, alpha=2),
    "constants": lambda s: s * torch.tensor(0.25) - np.float64(2) * torch.special.expit(s) + torch.full_like(s, 2),
    "quantised": lambda s: s + (2 * s).to(torch.int32).to(s.dtype) / 2,
    "logic on floats": lambda s: s * torch.logical_and(s, s.relu()) + torch.logical_not(s.floor()),
    "a row's own sum": lambda s: s - s.sum(-1, keepdim=True) / 7 + s.amax(-1, keepdim=True),
    "modules": lambda s: functional.mish(s) + functional.hardtanh(s) + functional.logsigmoid(s) + functional.elu(s),
}


@pytest.mark.slow
@PAIRS
@pytest.mark.parametrize("name", FORMULAS)
def test_a_users_activation(name, compiled, eager):
    activation = rp.Activation(FORMULAS[name], lambda s, a: 0.1 * FORMULAS[name](s).cos())
    found, expected = (trained(engine, activation, batch_size=3, lr=0.01) for engine in (compiled, eager))
    assert gap(found.net, expected.net) < 1e-12


RULES = {
    "lion": lambda w, g, s, m: (w - s.lr * (0.9 * m + 0.1 * g).sign(), 0.99 * m + 0.01 * g),
    "clipped by the norm": lambda w, g, s, m: (w - s.lr * g / g.norm().clamp(min=0.1), m),
    "in place": lambda w, g, s, m: (w.addcdiv_(m.mul_(0.5).add_(g), 1 + g.abs(), value=-0.05), m),
    "swapped": lambda w, g, s, m: (m * 0.1 + w - s.lr * g, w),
    "a constant state": lambda w, g, s, m: (w - s.lr * g * m, torch.ones_like(m) * s.t**-0.5),
    "guarded": lambda w, g, s, m: (torch.where(g.isfinite().all() & (g != 0).any(), w - s.lr * g, w), m),
    "centred": lambda w, g, s, m: (w - s.lr * (g - g.mean()), torch.maximum(m, g.abs().max())),
}


@pytest.mark.slow
@PAIRS
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", RULES)
def test_a_users_rule_and_loss(name, batch_size, compiled, eager):
    log_cosh = rp.Loss(lambda a, y: torch.log(torch.cosh(a - y)), lambda a, y: torch.tanh(a - y))
    options = {"optimizer": rp.UpdateRule(RULES[name], memory=1), "loss": log_cosh, "batch_size": batch_size}
    assert gap(trained(compiled, **options).net, trained(eager, **options).net) < 1e-12


STEEPNESSES = {
    "a number": lambda: 1.3,
    "a tensor": lambda: torch.tensor(1.3),
    "a parameter": lambda: torch.nn.Parameter(torch.tensor(1.3, dtype=torch.float64), requires_grad=False),
    "one for each neuron": lambda: torch.linspace(1.1, 1.5, 5, dtype=torch.float64),
}


@PAIRS
@pytest.mark.parametrize("sort", STEEPNESSES)
def test_a_captured_value_that_changes_takes_effect_in_the_same_kernel(sort, compiled, eager, built):
    beta = None
    activation = rp.Activation(lambda s: torch.tanh(beta * s), lambda s, a: beta * (1 - a * a))

    def anneal(_):
        nonlocal beta
        beta += 0.11  # in place, if it is a tensor

    def three_runs(engine):
        nonlocal beta
        beta = STEEPNESSES[sort]()
        yield trained(engine, activation)
        anneal(None)
        yield trained(engine, activation)
        yield trained(engine, activation, callback=anneal, every=1)

    expected, counts = list(three_runs(eager)), []
    assert min(gap(expected[0].net, expected[1].net), gap(expected[1].net, expected[2].net)) > 1e-4
    for found, wanted in zip(three_runs(compiled), expected, strict=True):
        assert gap(found.net, wanted.net) < 1e-12
        counts.append(len(built))
    assert 0 < counts[0] == counts[-1]


@PAIRS
@pytest.mark.parametrize("read", [float, torch.Tensor.item, torch.Tensor.tolist, lambda t: float(t.numpy())])
def test_a_number_read_from_a_captured_tensor_follows_it(read, compiled, eager):
    beta = torch.tensor(1.3)
    activation = rp.Activation(lambda s: torch.tanh(read(beta) * s), lambda s, a: read(beta) * (1 - a * a))
    for value in (1.3, 0.4):
        beta.fill_(value)
        assert gap(trained(compiled, activation).net, trained(eager, activation).net) < 1e-12


def counting_calls():
    calls = []
    return lambda s: calls.append(0) or s * (1 + len(calls) * 2**-52)


def remembering():
    seen = torch.zeros((), dtype=torch.float64)
    return lambda s: s + 0 * seen.add_(s.detach().sum())


@PAIRS
@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (torch.asinh, "no version of asinh"),
        (lambda s: s if s.sum() > -1e9 else -s, "depends on a tensor's values"),
        (lambda s: s + 0 * s.sum().item(), "depends on a tensor's values"),
        (lambda s: s + torch.from_numpy(np.cos(s.detach().numpy())), "depends on a tensor's values"),
        (lambda s: s - s.mean(0, keepdim=True), "mixes the rows"),
        (lambda s: s.bfloat16().double(), "no torch.bfloat16"),
        (counting_calls(), "changes from call to call"),
        (remembering(), "changes a tensor from outside"),
    ],
)
def test_a_formula_that_cannot_compile_runs_in_torch(value, reason, compiled, eager):
    odd = rp.Activation(value, lambda s, a: 1.0, name="odd")
    with pytest.warns(RuntimeWarning, match=rf"the step with Activation\('odd'\) is not compiled, as it.*{reason}"):
        run = trained(compiled, odd, batch_size=4, engine=None)
    assert run.engine == eager
    assert reason in run.message
    assert gap(run.net, trained(eager, odd, batch_size=4).net) < 1e-12
    with pytest.raises(ValueError, match=reason):
        trained(compiled, odd, batch_size=4)


@PAIRS
@pytest.mark.parametrize(
    "noise", [lambda g: torch.randn(()), torch.randn_like, lambda g: functional.dropout(g * 0 + 1)]
)
def test_random_draws_are_those_of_torch(noise, compiled, eager):
    noisy = rp.UpdateRule(lambda w, g, settings: w - settings.lr * (g + 0.1 * noise(g)))
    torch.manual_seed(0)
    expected, stream = trained(eager, optimizer=noisy), torch.get_rng_state()
    torch.manual_seed(0)
    with pytest.warns(RuntimeWarning, match="draws random numbers"):
        found = trained(compiled, optimizer=noisy, engine=None)
    assert gap(found.net, expected.net) == 0
    assert torch.equal(torch.get_rng_state(), stream)


def test_compiling_does_not_move_torchs_generator(built):
    net, stream = (
        mlp([3, 5, 2], activation=rp.Activation(torch.atan, lambda s, a: 1 / (1 + s * s))),
        torch.get_rng_state(),
    )
    rp.compare(net, X, Y, epochs=1)
    assert built
    assert torch.equal(torch.get_rng_state(), stream)


def test_a_fault_of_the_compiler_itself_leaves_the_run_to_torch(built, monkeypatch):
    monkeypatch.setattr(Routine, "run", lambda *_: [][0])
    with pytest.warns(RuntimeWarning, match="the compiler failed.*IndexError"):
        run = rp.train(mlp([3, 5, 2], activation="tanh"), X, Y, epochs=3, lr=0.05)
    assert gap(run.net, trained("matrix").net) == 0


def test_threads_trace_and_train_side_by_side(built):
    def train(number):
        activation = rp.Activation(lambda s: torch.tanh(s) ** (1 + number // 2), lambda s, a: 1 - a * a)
        engines = ("kernel", "matrix") if number % 2 else ("compiled", "eager")
        return [flat(trained(engine, activation, batch_size=3).net) for engine in engines]

    with ThreadPoolExecutor(4) as threads:
        for found, expected in threads.map(train, range(8)):
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    assert len(built) >= 8
