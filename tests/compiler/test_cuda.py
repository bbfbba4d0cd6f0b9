"""Without a GPU: the kernels' CUDA form, in numba's simulator and through its PTX compiler."""

from importlib.util import find_spec

import pytest

from tests.support import python

pytestmark = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the cuda extra")
CASES = """
import numpy as np, torch, retroprop as rp
x, y = rp.datasets.xor()

def odd(s):
    whole, flags = (3 * s).int(), torch.logical_xor(s > 0, s.floor()) | s.isnan()
    others = s.round() + s.ceil() + s.trunc() + s.atan() + s.sin() + s.expm1().clamp(max=2) + (s.abs() + 1) ** 0.3
    return s + 0.01 * (others + (~whole & 5) - whole.long().abs() + ~flags + flags.any(-1, keepdim=True))

class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.slide = torch.nn.Embedding(2, 2), torch.nn.Conv1d(2, 2, 2, padding=1)
        self.norm, self.drop, self.last = torch.nn.LayerNorm(3), torch.nn.Dropout(0.2), torch.nn.Linear(5, 1)

    def forward(self, x):
        h = self.drop(self.norm(self.slide(self.embed(x)))).tanh()
        return self.last(torch.cat([h[:, 0].flip(1), h.amax(2)], 1))

cases = [
    dict(sizes=[2, 2, 1], lr=[0.5, 2], target_loss=0.13, dtype=torch.float64),
    dict(sizes=[2, 3, 2], activation="gelu", output="softmax", loss="cross_entropy", optimizer="adam", lr=0.1,
         batch_size=3, validation_masks=np.eye(4)[:3], patience=1, dtype=torch.float32),
    dict(sizes=[2, 3, 1], activation=rp.Activation(odd, lambda s, a: 1.0), row_weights=[1, 0, 2, 1], momentum=0.5,
         shuffle_seed=3, validation=(x[:3], y[:3]), dtype=torch.float64),
    dict(sizes=Module, x=torch.as_tensor(x).long(), batch_size=3, momentum=0.5, epochs=2, dtype=torch.float64),
]
cases = [dict(x=x, y=y, seeds=range(3), epochs=3, method=METHOD) | case for case in cases]
"""
PROGRAMS = """
from retroprop.training.engines.compiled import launching
programs = {}
launching._first_of_its_kind = lambda program: programs.setdefault(program, program)
"""


@pytest.mark.parametrize("method", ["delta", "autograd"])
def test_the_simulator_matches_the_cpu(method):
    code = """
import pandas as pd
for case in cases:
    expected, found = rp.sweep(**case), rp.sweep(**case, engine="cuda")
    assert found.engine == "cuda"
    tolerance = 1e-12 if case["dtype"] == torch.float64 else 1e-4
    pd.testing.assert_frame_equal(found.table, expected.table, rtol=tolerance, atol=0)
    for member in range(len(found)):
        states = (result.net(member).state_dict() for result in (found, expected))
        torch.testing.assert_close(*states, rtol=0, atol=tolerance)
on_cuda = [program for program in programs if program.plan.schedule.cuda]
assert all(program.checked for program in on_cuda)
print(*(program.write.__name__ for program in on_cuda))
"""
    printed = python(f"METHOD = {method!r}" + CASES + PROGRAMS + code, NUMBA_ENABLE_CUDASIM=1)
    assert set(printed.split()) == {"write_training", "_write_totals"}


@pytest.mark.parametrize(("method", "number"), [("autograd", 1), ("delta", 2), ("delta", 3)])
def test_it_compiles_to_ptx(method, number):
    code = """
import numba
from numba import cuda
from retroprop.compiler.graph import NotCompilable
from retroprop.training import measures
from retroprop.training.engines.compiled import graphs, plan, totals

# The plans are made for a GPU, and the sweep then runs in torch, since nothing can start them.
def for_cuda(problem, batch_rows, cuda, weighted, choose=plan.choose_schedule):
    return choose(problem, batch_rows, True, weighted)
def refuse(*_):
    raise NotCompilable("there is no GPU")
graphs.choose_schedule = totals.choose_schedule = for_cuda
launching.Program.require_agreement = refuse
own_totals = measures._totals
measures._totals = lambda problem, engine, *rest: own_totals(problem, "cuda", *rest)
rp.sweep(**cases[NUMBER])
for name, program in {program.write.__name__: program for program in programs}.items():
    assert program.plan.schedule.cuda
    real = getattr(numba, program.plan.schedule.real)
    def kind(array):
        is_real = array == "state" or array.endswith(("_x", "_y", "_weights"))
        return (real if is_real else numba.int32 if array == "order" else numba.float64)[::1]
    signature = (*map(kind, program.arrays), *[numba.int64] * len(program.integers))
    ptx, _ = cuda.compile_ptx(program.cuda_function(), signature, cc=(9, 0))
    assert ".entry" in ptx
    assert (ptx.count("fma.rn.f32") > ptx.count("fma.rn.f64")) == (real == numba.float32)
    print(name)
"""
    printed = python(f"METHOD, NUMBER = {method!r}, {number}" + CASES + PROGRAMS + code)
    assert printed.split() == ["write_training", "_write_totals"]
