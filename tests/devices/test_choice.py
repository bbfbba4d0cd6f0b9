"""Which engine `device="cuda"` takes, and what happens when its kernel cannot serve."""

import numpy as np
import pytest
import torch
from torch import nn

import retroprop as rp
from retroprop.compiler import ptx
from tests.devices.driver import Status
from tests.devices.make_believe import forget_kernels, make_believe
from tests.devices.scenarios import WAYS, X, Y, net, own_module
from tests.support import gap


@pytest.fixture
def new_programs():
    forget_kernels()
    yield
    forget_kernels()


@pytest.mark.parametrize("method", WAYS)
def test_small_nets_take_the_kernel(method):
    with make_believe():
        results = [rp.train(own, X, Y, method=method, epochs=1, lr=0.01) for own in (net("cuda"), own_module("cuda"))]
        results.append(rp.sweep([2, 3, 1], X, Y, method=method, epochs=1, device="cuda"))
    assert [(result.engine, list(result.notes)) for result in results] == [("cuda", [])] * 3


def test_more_work_than_suits_a_thread_goes_to_torch_without_a_note():
    pictures = np.zeros((2, 1, 60, 60), np.float32)
    with make_believe() as gpu:
        slides = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).cuda()
        runs = [
            rp.train(net("cuda", [2, 1000, 1]), X, Y, epochs=1),
            rp.train(net("cuda", [2, 200, 1]), X, Y, epochs=1, batch_size=None),
            rp.train(slides, pictures, X[:2], epochs=1),
        ]
    assert [(run.engine, run.notes) for run in runs] == [("matrix", [])] * 3
    assert not gpu.driver.launches


def test_mps_uses_torch():
    with make_believe("mps"):
        assert rp.train(net("mps"), X, Y, epochs=1).engine == "matrix"
        with pytest.raises(ValueError, match="needs device='cuda'"):
            rp.train(net("mps"), X, Y, epochs=1, engine="cuda")


def assert_falls_back(reason):
    with pytest.warns(RuntimeWarning, match=reason):
        run = rp.train(net("cuda"), X, Y, epochs=2)
    assert run.engine == "matrix" and reason in run.notes[0]
    assert gap(run.net, rp.train(net("cpu"), X, Y, epochs=2, engine="matrix").net) == 0
    with pytest.raises(ValueError, match=reason):
        rp.train(net("cuda"), X, Y, epochs=2, engine="cuda")


def test_without_the_extra():
    with make_believe(has_extra=False):
        assert_falls_back("'cuda' extra")


def test_a_kernel_that_computes_wrongly_is_not_used(new_programs, monkeypatch):
    with make_believe(), monkeypatch.context() as patch:
        patch.setattr(ptx, "to_ptx", lambda text: text.replace("fneg float", "fadd float 0.0,").encode())
        assert_falls_back("differs from eager torch")


def test_a_driver_that_refuses_the_kernel(new_programs):
    with make_believe() as gpu:
        gpu.driver.cuModuleLoadData = lambda image: (Status.CUDA_ERROR_INVALID_PTX, None)
        assert_falls_back("CUDA_ERROR_INVALID_PTX")


def test_a_module_stays_on_the_gpu_when_tracing_fails():
    class Branches(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    with make_believe(), pytest.warns(RuntimeWarning, match="control flow"):
        assert rp.train(Branches(2, 1).cuda(), X, Y, epochs=1, lr=0.01).net.weight.is_cuda


FAULTS = {
    "same device": lambda there: there + torch.ones(2, device="cpu"),
    "to numpy": lambda there: there.numpy(),
    "indices": lambda there: torch.ones(2, device="cpu")[there.long()],
    "float64": lambda there: there.double(),
    "widening": lambda there: there.to("cpu", torch.float64),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_make_believe_gpu_refuses_what_a_real_one_would(message):
    with make_believe("mps", is_default=True), pytest.raises((RuntimeError, TypeError), match=message):
        FAULTS[message](torch.ones(2).exp())
