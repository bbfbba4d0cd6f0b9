"""Without a GPU: the kernel's CUDA form, in numba's simulator and through its PTX compiler."""

from importlib.util import find_spec

import pytest

from tests.support import python

pytestmark = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the cuda extra")
CASES = """
import numpy as np, torch, retroprop as rp
x, y = rp.datasets.xor()
cases = [
    dict(sizes=[2, 2, 1], x=x, y=y, lr=[0.5, 2], target_loss=0.13, dtype=torch.float64),
    dict(sizes=[2, 3, 2], x=x, y=y, activation="gelu", output="softmax", loss="cross_entropy", optimizer="adam", lr=0.1,
         batch_size=3, validation_masks=np.eye(4)[:3], patience=1, dtype=torch.float32),
]
"""


def test_the_simulator_matches_the_cpu():
    code = """
for case in cases:
    found, expected = (rp.sweep(**case, seeds=range(3), epochs=3, engine=engine) for engine in ("cuda", "kernel"))
    assert found.engine == "cuda"
    tolerance = 1e-12 if case["dtype"] == torch.float64 else 1e-4
    assert (found.table.epochs == expected.table.epochs).all() and (found.table.status == expected.table.status).all()
    assert np.allclose(found.table.loss, expected.table.loss, tolerance, 0)
    for member in range(len(found)):
        states = (result.net(member).state_dict() for result in (found, expected))
        torch.testing.assert_close(*states, rtol=0, atol=tolerance)
print("compared")
"""
    assert "compared" in python(CASES + code, NUMBA_ENABLE_CUDASIM=1)


def test_it_compiles_to_ptx():
    code = """
import numba
from numba import cuda
from retroprop.kernel.cache import cuda_function
from retroprop.kernel.plan import ARRAYS, INTEGERS
from retroprop.training.engines import compiled_delta

plans, make_plan = [], compiled_delta.make_plan
def also_for_cuda(*given, **named):
    plans.append(make_plan(*given, **named | {"cuda": True}))
    return make_plan(*given, **named)
compiled_delta.make_plan = also_for_cuda
for case in cases:
    rp.sweep(**case, seeds=range(3), epochs=1)
    real = getattr(numba, plans[-1].real)
    kinds = {"ledger": numba.float64, "history": numba.float64, "rate_factors": numba.float64, "order": numba.int32}
    signature = (*(kinds.get(name, real)[::1] for name in ARRAYS), *[numba.int64] * len(INTEGERS))
    ptx, _ = cuda.compile_ptx(cuda_function(plans[-1])[0], signature, cc=(9, 0))
    print(".entry" in ptx, ptx.count("fma.rn.f32") > ptx.count("fma.rn.f64"))
"""
    assert python(CASES + code).split() == ["True", "False", "True", "True"]
