"""The GPU's kernels. Their LLVM text runs on the make-believe driver, and NVIDIA's own assembler takes their PTX."""

import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import retroprop as rp
from retroprop.compiler import cuda, ptx
from retroprop.compiler.graph import NotCompilable
from retroprop.training.engines.compiled import launching
from tests.devices.make_believe import forget_kernels, make_believe
from tests.devices.scenarios import module, wave
from tests.layers.cases import CASES, LAYERS, assert_same, built, plain_loop

needs_the_extra = pytest.mark.skipif(not ptx.has_cuda_extra(), reason="needs the cuda extra")
WORLDS = [  # as the default device, since some layers make their own masks
    pytest.param(partial(make_believe, is_default=True), id="cuda"),
    pytest.param(partial(torch.device, "cuda"), id="real_cuda", marks=pytest.mark.gpu),
]
XOR = x, y = rp.datasets.xor()
MOST_SECONDS = 10  # of CPU time, from LLVM's text to PTX
COMMON_LAYERS = ("dense", "layer norm", "embedding", "conv2d", "max pool 2d", "GRU cell", "causal attention")
UNCOMPILED_LAYERS = ("batch norm",)  # it moves its running statistics


def odd(s):
    whole, flags = (3 * s).int(), torch.logical_xor(s > 0, s.floor()) | s.isnan()
    others = s.round() + s.ceil() + s.trunc() + s.atan() + s.sin() + s.expm1().clamp(max=2) + (s.abs() + 1) ** 0.3
    return s + 0.01 * (others + s.cos() + (~whole & 5) - whole.long().abs() + ~flags + flags.any(-1, keepdim=True))


SWEEPS = {
    "members that stop": {"sizes": [2, 2, 1], "lr": [0.5, 2], "target_loss": 0.13, "seeds": range(40), "epochs": 30},
    "classes": {
        **{"sizes": [2, 3, 2], "activation": "gelu", "output": "softmax", "loss": "cross_entropy", "optimizer": "adam"},
        **{"lr": 0.1, "batch_size": 3, "validation_masks": np.eye(4)[:3], "patience": 1, "dtype": torch.float32},
    },
    "odd operations": {
        **{"sizes": [2, 3, 1], "activation": rp.Activation(odd, lambda s, a: 1.0), "row_weights": [1, 0, 2, 1]},
        **{"momentum": 0.5, "shuffle_seed": 3, "validation": (x[:3], y[:3])},
    },
    "a wide net": {"sizes": [2, 400, 1], "lr": 0.01, "seeds": range(33)},
    "dropout": {"sizes": module, "batch_size": 3, "momentum": 0.5, "lr": 0.05},
    "a source": {
        "sizes": [2, 3, 1],
        "x": wave,
        "y": None,
        "batch_size": 2,
        "steps_per_epoch": 3,
        "dtype": torch.float32,
    },
    "random feedback": {"sizes": [2, 3, 3, 1], "feedback": "random"},
    "direct feedback": {"sizes": [2, 3, 3, 1], "feedback": "direct", "batch_size": 2},
    "own tables": {"sizes": [2, 3, 1], "x": torch.stack([x, -x, 2 * x]), "y": torch.stack([y] * 3)},
}


@pytest.fixture
def texts(monkeypatch):
    """Of the kernels that the test builds."""
    found, build = [], launching.CudaKernel
    monkeypatch.setattr(launching, "CudaKernel", lambda machine: found.append(machine.module_text()) or build(machine))
    forget_kernels()
    return found


def assert_assembles(texts):
    from cuda.bindings import nvjitlink

    assert texts
    for text in texts:
        started = time.process_time()
        code = ptx.to_ptx(text)
        assert time.process_time() - started < MOST_SECONDS
        assert b".entry kernel" in code and b".extern" not in code
        linker = nvjitlink.create(2, ["-arch=sm_90", "-O0"])
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, code, len(code), "kernel")
        nvjitlink.complete(linker)
        assert nvjitlink.get_linked_cubin_size(linker)
        nvjitlink.destroy(linker)


def swept(name, method, device):
    options = {"x": x, "y": y, "seeds": range(3), "epochs": 3, "dtype": torch.float64} | SWEEPS[name]
    return rp.sweep(**options, method=method, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("method", ["delta", "autograd"])
@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_matches_the_cpus(name, method, world):
    expected, tolerance = swept(name, method, "cpu"), 1e-4 if "dtype" in SWEEPS[name] else 1e-11
    with world():
        found = swept(name, method, "cuda")
    assert found.engine == "cuda"
    pd.testing.assert_frame_equal(found.table, expected.table, rtol=tolerance, atol=0)
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=tolerance)


@needs_the_extra
@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweeps_kernels_compile_to_ptx(name, texts):
    with make_believe():
        swept(name, "delta", "cuda")
    assert len(texts) >= 2  # one trains, and the others measure
    assert_assembles(texts)


def layers():
    for name in (name for name in LAYERS if name not in UNCOMPILED_LAYERS):
        yield pytest.param(name, marks=[pytest.mark.slow] * (name not in COMMON_LAYERS))


@needs_the_extra
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("name", list(layers()))
def test_each_kind_of_layer_trains_as_in_torch_and_compiles_to_ptx(name, world, texts):
    net, x, y = built(CASES[name], rows=4)
    expected, losses = plain_loop(net, x, y, 2, batch=2)
    # The ways take turns. The tape copies an overwritten tensor at a level that the make-believe GPU cannot see.
    method = "autograd" if list(LAYERS).index(name) % 2 or "in place" in name else "delta"
    with world():
        run = rp.train(net.cuda(), x, y, method=method, engine="cuda", epochs=2, batch_size=2, lr=0.05, shuffle=False)
        assert_same([part.cpu() for part in net.parameters()], list(expected.parameters()), 1e-9)
    assert run.losses == pytest.approx(losses, rel=1e-9)
    assert_assembles(texts)


def test_memory_that_a_thread_cannot_hold_is_shared_out_among_the_threads(texts, monkeypatch):
    monkeypatch.setattr(cuda, "_LOCAL_BYTES", 0)
    options = {"seeds": range(70), "epochs": 2, "batch_size": 3, "lr": 0.05, "dtype": torch.float64}
    with make_believe():
        found = rp.sweep(module, *XOR, device="cuda", **options)
    assert found.engine == "cuda"
    assert_same(found.weights, rp.sweep(module, *XOR, **options).weights)


@needs_the_extra
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without NVIDIA's driver")
def test_the_real_bindings_take_the_arguments_and_then_miss_the_driver():
    """They convert their arguments first, so a wrong one would raise a TypeError."""
    driver = ptx._driver()
    calls = [
        ("cuInit", 0),
        ("cuDeviceGet", 0),
        ("cuDevicePrimaryCtxRetain", driver.CUdevice(0)),
        ("cuCtxPushCurrent", driver.CUcontext(0)),
        ("cuCtxPopCurrent",),
        ("cuModuleLoadData", b"\0"),
        ("cuModuleGetFunction", driver.CUmodule(0), b"kernel"),
        ("cuLaunchKernel", driver.CUfunction(0), 1, 1, 1, 32, 1, 1, 0, 0, 0, 0),
    ]
    for name, *arguments in calls:
        with pytest.raises(NotCompilable, match="NVIDIA's driver"):
            ptx._call(name, *arguments)
