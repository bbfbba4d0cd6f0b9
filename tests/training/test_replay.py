"""The first check of a kernel, `compare` and `audit` see a fault in the code that trains, and nothing else."""

import numpy as np
import pytest
import torch

import retroprop as rp
from retroprop.compiler import elementary
from retroprop.compiler.values import Array, where
from retroprop.training.engines.compiled.engine import CompiledEngine
from retroprop.training.replay import TOLERANCE
from tests.compiler.harness import forget_kernels
from tests.support import gap, mlp, rows

DTYPES = [torch.float32, torch.float64]
METHODS = ["delta", "autograd"]
# The layers' sizes, the number of rows, and the batch size.
SCHEDULES = {"online": ([3, 5, 2], 12, 1), "batches": ([3, 5, 2], 30, 8), "team": ([120, 170, 3], 100, 48)}


class Fault:
    """While it is on, one method's kernel is 2% off: in its rate, in its tanh, or in its second thread's tanh."""

    def __init__(self, monkeypatch, folder):
        forget_kernels(monkeypatch, folder)
        self.place, self.method = None, None
        errors, advance = np.zeros(2), CompiledEngine.advance  # the kernel reads its two threads' errors as it runs

        def tanh(x):
            own = Array(x.machine, f"inttoptr (i64 {errors.ctypes.data} to ptr)", "float64")
            error = where(x.machine.integer("thread") == 0, own.load(0), own.load(1))
            return elementary.tanh(x) * (1 + error.to(x.kind))

        def faulty(engine, chunk):
            place = self.place if engine.problem.config.method == self.method else None
            errors[:] = {"tanh": 0.02, "second thread": (0, 0.02)}.get(place, 0)
            return advance(engine, chunk._replace(rate_factors=chunk.rate_factors * (1.02 if place == "rate" else 1)))

        monkeypatch.setitem(elementary.FUNCTIONS, "tanh", tanh)
        monkeypatch.setattr(CompiledEngine, "advance", faulty)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@pytest.fixture
def fault(monkeypatch, tmp_path):
    return Fault(monkeypatch, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "optimizer"), [(torch.float32, "sgd"), (torch.float64, "sgd"), (torch.float32, "adam")]
)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_compare_and_audit_see_a_fault_that_starts_after_the_first_check(schedule, dtype, optimizer, fault):
    sizes, count, batch_size = SCHEDULES[schedule]
    net, data = mlp(sizes, activation="tanh", dtype=dtype), rows(sizes, count, dtype=dtype)
    options = {"epochs": 1, "batch_size": batch_size, "optimizer": optimizer}
    assert rp.compare(net, *data, **options).gradient_gap < TOLERANCE[dtype]
    for fault.method in METHODS:
        for fault.place in ["rate", "tanh", *["second thread"] * (schedule == "team")]:
            assert rp.compare(net, *data, **options).gradient_gap > 0.005
            with pytest.warns(RuntimeWarning, match="the audit in epoch 1 found a gap"):
                run = rp.train(net, *data, method=fault.method, audit=1, **options)
            assert run.engine in ("kernel", "compiled")
            assert min(run.audit.values()) > 0.005


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("place", ["rate", "tanh"])
@pytest.mark.parametrize(("lr", "size"), [(0.1, 1), (1e-9, 1), (1e-13, 1e6)], ids=["usual", "slow", "huge rows"])
def test_a_kernel_that_fails_its_first_check_is_neither_used_nor_kept(method, place, lr, size, fault, tmp_path):
    fault.method, fault.place = method, place
    x, y = rows([3, 2], 12, dtype=torch.float32)
    found, expected = (mlp([3, 3, 5, 2], activation=["identity", "tanh"], output="identity").float() for _ in range(2))
    found.layers[0].weight.data /= size
    expected.layers[0].weight.data /= size
    options = {"epochs": 2, "lr": lr, "method": method}
    with pytest.warns(RuntimeWarning, match="differs from eager torch"):
        run = rp.train(found, x * size, y, **options)
    assert run.engine in ("matrix", "eager")
    assert "differs from eager torch" in run.message
    rp.train(expected, x * size, y, engine=run.engine, **options)
    assert gap(found, expected) == 0
    assert list(tmp_path.rglob("*.kernel")) == []


@pytest.mark.parametrize("batch_size", [1, 5, None])
def test_a_sweeps_kernel_is_checked_too(batch_size, fault):
    fault.method, fault.place = "delta", "tanh"
    with pytest.warns(RuntimeWarning, match="differs from eager torch"):
        result = rp.sweep(
            [3, 4, 2], *rows([3, 2], 12), activation="tanh", seeds=range(3), epochs=1, batch_size=batch_size
        )
    assert result.engine == "matrix"


def zeroed(net):
    for parameter in net.parameters():
        parameter.data.zero_()
    return net


def calm_cases(dtype):
    """Each gives a net, its rows, and options, under which rounding is magnified."""
    xor, noise = rp.datasets.xor(), rows([4, 2], 40, dtype=dtype)
    grid = np.random.default_rng(0).integers(0, 2, (40, 7)).astype(float)

    def net(sizes=(4, 9, 2), **options):
        return rp.MLP(sizes, seed=0, dtype=dtype, **options)

    return {
        "adam": (net(), noise, {"optimizer": "adam", "lr": 0.05}),
        "adam at a minimum": (
            net([2, 4, 1], output="identity"),
            xor,
            {"optimizer": "adam", "lr": 0.02, "epochs": 3000},
        ),
        "rprop": (net(), noise, {"optimizer": "rprop", "epochs": 400}),
        "rprop at a minimum": (net([4, 2], output="identity"), noise, {"optimizer": "rprop", "epochs": 400}),
        "relu": (net([2, 8, 8, 1], activation="relu"), xor, {"lr": 0.5, "epochs": 2000}),
        "relu with adam": (net(activation="relu"), noise, {"optimizer": "adam", "lr": 0.1, "batch_size": 4}),
        "zero start": (zeroed(net([2, 3, 1])), xor, {"lr": 0.5}),
        "zero start with adam": (zeroed(net([2, 3, 1])), xor, {"optimizer": "adam", "batch_size": None}),
        "zero start with rprop": (zeroed(net([2, 3, 1], activation="tanh")), xor, {"optimizer": "rprop"}),
        "perceptron": (zeroed(rp.Perceptron(2, dtype=dtype)), xor, {}),
        "perceptron with many ties": (zeroed(rp.Perceptron(6, dtype=dtype)), (grid[:, :6], grid[:, 6]), {"lr": 0.1}),
        "converged": (net([2, 4, 1], activation="tanh", output="identity"), xor, {"lr": 0.1, "epochs": 5000}),
        "saturated": (net(init_scale=50), noise, {}),
        "saturated with adam": (net(init_scale=50, activation="tanh"), noise, {"optimizer": "adam"}),
        "saturated outputs": (
            net([2, 4, 1], output="sigmoid"),
            xor,
            {"loss": "binary_cross_entropy", "optimizer": "rprop", "epochs": 300},
        ),
        "large rate": (net(activation="tanh", output="sigmoid"), noise, {"lr": 30, "momentum": 0.9}),
        "huge inputs": (net(), (noise[0] * 1e4, noise[1]), {"lr": 1e-4}),
    }


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", calm_cases(torch.float32))
def test_rounding_raises_no_alarm(name, dtype, monkeypatch, tmp_path):
    forget_kernels(monkeypatch, tmp_path)  # so that the first check runs too
    net, data, options = calm_cases(dtype)[name]
    options = {"epochs": 20} | options
    every = options["epochs"] // 20
    both = rp.compare(net, *data, every=every, audit=every, **options)
    assert (both.delta.engine, both.autograd.engine) == ("kernel", "compiled")
    assert max(*both.delta.audit.values(), *both.autograd.audit.values()) <= TOLERANCE[dtype]
    assert both.gradient_gap <= TOLERANCE[dtype]


def test_a_sweep_on_one_long_batch_passes_its_first_check(monkeypatch, tmp_path):
    forget_kernels(monkeypatch, tmp_path)
    assert rp.sweep([3, 4, 2], *rows([3, 2], 2000), seeds=range(5), epochs=1, batch_size=None).engine == "kernel"
