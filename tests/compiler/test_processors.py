"""Other CPUs than this one. `make arm` runs these tests on an emulated ARM too."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from retroprop.compiler import layout, native, processor
from retroprop.compiler.processor import Processor
from tests.compiler.harness import assert_same, compiled
from tests.training.differential import Case

FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
NEHALEM = Processor("x86_64", "nehalem", "+sse4.2,-avx,-fma")
FUNCTIONS = {name: getattr(torch, name) for name in ("exp", "expm1", "sigmoid", "tanh", "log", "erf", "sin", "cos")}


@pytest.mark.parametrize(
    ("cpu", "registers", "has_fma"),
    [
        (NEHALEM, (16, 12), False),
        (Processor("x86_64", "sandybridge", "+avx,-avx2,-fma"), (32, 12), False),
        (Processor("x86_64", "haswell", "+avx,+avx2,+fma,-avx512f"), (32, 12), True),
        (Processor("x86_64", "znver4", "+avx,+fma,+avx512f,+avx512vl,+avx512dq,+avx512bw"), (64, 24), True),
        (Processor("aarch64", "neoverse-n1", "+neon"), (16, 24), True),
        (Processor("arm64", "apple-m1", ""), (16, 24), True),
    ],
)
def test_what_each_cpu_has(cpu, registers, has_fma, monkeypatch):
    monkeypatch.setattr(processor, "host", lambda: cpu)
    assert (layout.vector_registers(), cpu.has_fma) == (registers, has_fma)


def test_torch_finds_no_wider_vectors_on_this_cpu():
    least = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)
    assert layout.vector_registers()[0] >= least


@FLOATS
def test_a_kernel_flushes_denormals_and_puts_the_mode_back(dtype):
    tiny = torch.finfo(dtype).tiny
    x = torch.tensor([tiny, tiny / 8, 1], dtype=dtype)
    [found] = compiled(lambda x: {"smaller": x * 0.25, "larger": x * 16}, [{"x": x}])
    assert found["smaller"].tolist() == [0, 0, 0.25]
    assert found["larger"].tolist() == [16 * tiny, 0, 16]
    assert (x * 0.25).all()


@FLOATS
@pytest.mark.skipif(not processor.host().is_x86, reason="runs x86 code")
def test_without_fma_the_functions_are_as_exact_and_call_no_slow_stand_in(dtype, monkeypatch):
    codes, compile_text = [], native._object_code
    monkeypatch.setattr(native, "_object_code", lambda text: codes.append(compile_text(text)) or codes[-1])
    monkeypatch.setattr(processor, "host", lambda: NEHALEM)
    # Next to a multiple of π/2, a sine shows every digit that the reduction lost.
    angles = np.arange(63_000) * (math.pi / 2)
    sizes = torch.tensor(np.concatenate([angles, np.geomspace(1e-30, 1e8, 4000), np.linspace(0, 712, 8000)]))
    values, limits = torch.cat([sizes, -sizes]).to(dtype), torch.finfo(dtype)
    [found] = compiled(lambda x: {name: function(x) for name, function in FUNCTIONS.items()}, [{"x": values}])
    for name, function in FUNCTIONS.items():
        assert_same(found[name], function(values.double()).to(dtype), name, 5, limits.tiny / limits.eps / 5)
    [code] = codes
    assert b"\0sin" in code and b"\0fma" not in code  # the names of the functions that it takes from libm


NEON_CASES = {
    "online": Case((33, 70, 3), 9, 1, dtype=torch.float32),
    "batches by autograd": Case((9, 37, 3), 41, 19, method="autograd", optimizer="adam", activation="gelu"),
    "a team": Case((40, 45, 2), 450, 220, dtype=torch.float32, loss="cross_entropy", epochs=1),
    "lanes": Case((3, 7, 2), 11, 1, members=21, activation="sigmoid", order="own"),
    "lanes in batches": Case((3, 7, 2), 17, 5, members=21, dtype=torch.float32, method="autograd", weighted=True),
}


@pytest.mark.parametrize("name", NEON_CASES)
def test_tiles_for_the_32_registers_of_neon_match_a_plain_loop(name):
    replace(NEON_CASES[name], registers=(16, 24)).assert_right_on_any_number_of_threads()
