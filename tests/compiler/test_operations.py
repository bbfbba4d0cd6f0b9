"""Every operation that the compiler accepts, against torch."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional

from retroprop.compiler import indexing, operations
from retroprop.compiler.graph import NotCompilable
from retroprop.compiler.tracing import DispatchMode
from tests.compiler.harness import ACROSS_LANES, ALONG_ENTRIES, assert_matches_torch, assert_same, compiled, traced

FLOATS = [torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.int32, torch.int64, torch.bool]
REALS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.3, -0.3, 0.5, 1, -1, 1.5, 2.5, -2.5, 3, -3, 7, 25, -25]
WHOLE = [0, 1, -1, 2, -2, 3, -3, 7, 25, -25, 0, 4, 5, -6, 1, 9, -11, 12]


def by_name(names):
    return {name: getattr(functional, name, None) or getattr(torch, name) for name in names.split()}


def methods(names):
    """In-place methods, which work on a copy."""
    return {
        name: lambda x, *rest, name=name: getattr(x.expand(-1, len(REALS)).clone(), name)(*rest)
        for name in names.split()
    }


UNARY = {
    **by_name("exp expm1 log log1p sigmoid tanh erf sin cos tan sinh cosh atan arctan sqrt rsqrt reciprocal square"),
    **by_name("neg abs sign sgn floor ceil trunc round isnan isinf isfinite logical_not bitwise_not clone detach"),
    **by_name("relu relu6 leaky_relu elu selu silu mish softplus softsign gelu logsigmoid hardtanh hardswish"),
    **by_name("hardsigmoid positive zeros_like ones_like"),
    **methods("exp_ tanh_ sigmoid_ neg_ abs_ sqrt_ relu_ sign_ logical_not_ zero_"),
    **{f"power {n}": lambda x, n=n: x**n for n in (0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, 0.3, 2.0)},
    "power of a number": lambda x: 2.0**x,
    "high power": lambda x: x**17.0,
    "gelu by tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "softplus with keywords": lambda x: functional.softplus(x, beta=3, threshold=2),
    "elu with keywords": lambda x: functional.elu(x.clone(), alpha=0.7, inplace=True),
    "leaky_relu with keywords": lambda x: functional.leaky_relu(x.clone(), negative_slope=0.2, inplace=True),
    "hardtanh with keywords": lambda x: functional.hardtanh(x, min_val=-2, max_val=3),
    "clamp": lambda x: x.clamp(-1, 2.5),
    "clamp from above": lambda x: x.clip(max=1),
    "clamp with crossed bounds": lambda x: x.clamp(2, -2),
    "clamp to NaN": lambda x: x.clamp(min=math.nan),
    **{f"shift by {n}": lambda x, n=n: x >> n for n in (0, 1, 31)},
    "expit": torch.special.expit,
    "fill": lambda x: torch.empty_like(x).fill_(2) * x,
    "alias": lambda x: x[...],
    "full_like": lambda x: torch.full_like(x, fill_value=2.5) * x,
    "new tensors": lambda x: x * x.new_full((1,), 3) + x.new_ones(()) - x.new_zeros(len(x), 1),
    "factories": lambda x: x * torch.full((1,), 2.5) + torch.ones(len(x), 1) + torch.zeros((), dtype=torch.int64),
    "a literal tensor": lambda x: x * torch.tensor(0.25) - np.float64(2) * x,
    "where between numbers": lambda x: torch.where(x > 0, 1.5, -2) * x,
}
BINARY = {
    **by_name("add sub rsub mul div true_divide maximum minimum clamp_min clamp_max lt le gt ge eq ne"),
    **by_name("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"),
    **methods("copy_ add_ sub_ mul_ div_ clamp_min_ gt_ logical_and_ __iand__"),
    "pow": lambda a, b: torch.pow(a * 1.0, b),
    "reflected": lambda a, b: b / a,
    "add with alpha": lambda a, b: torch.add(a, other=b, alpha=3),
    "sub with alpha": lambda a, b: a.sub(b, alpha=-2),
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=2),
    "addcdiv": lambda a, b: torch.addcdiv(a, a, b, value=0.5),
    "lerp": lambda a, b: torch.lerp(a, b, 0.3),
    "lerp near the end": lambda a, b: torch.lerp(a, b, 1.0),
    "lerp by a tensor": lambda a, b: torch.lerp(a, a * 2, b),
    "where": lambda a, b: torch.where(a > 0, a, b),
    "masked_fill": lambda a, b: a.masked_fill(a > 1, b),
    "clamp between tensors": lambda a, b: a.clamp(min=b, max=b + 2),
    "type_as": lambda a, b: (a > 1).type_as(b) + b,
}
STRUCTURAL = {
    "binary_cross_entropy": lambda a, b: functional.binary_cross_entropy(
        (a / 4).sigmoid(), b.detach().sigmoid(), reduction="none"
    ),
    "transposes": lambda a, b: a.t() * 2 + a.mT + a.transpose(1, 0) + a.permute(1, 0),
    "axes of size 1": lambda a, b: a.unsqueeze(0).squeeze().view(1, 5, 1, 11).squeeze(2) * 2,
    "expand": lambda a, b: a.sum(0).expand(3, 5, 11) * a,
    "flattened": lambda a, b: (a.flatten() * 2).sum() + a.t().reshape(-1).amax(),
    "matrix product": lambda a, b: a @ b.t(),
    "matrix by vector": lambda a, b: a @ b.amax(0),
    "vector by matrix": lambda a, b: a.amax(1) @ b,
    "dot": lambda a, b: a.amax(0) @ b.amin(0),
    "stacks of products": lambda a, b: a[:4].view(2, 2, 11) @ b[1:].view(2, 11, 2),
    "addmm": lambda a, b: torch.addmm(b[:, 0], a, b.t()),
    "addmm with keywords": lambda a, b: torch.addmm(b[:, :1], a, b.t(), beta=2, alpha=-3),
    "addmm that ignores its start": lambda a, b: torch.addmm(a[:, :5], b, b.t(), beta=0),
    "addmv": lambda a, b: torch.addmv(b[:, 1], a, b[0], alpha=2),
    "baddbmm": lambda a, b: torch.baddbmm(
        b[0, :3], a[:4].view(2, 2, 11), b.flatten()[:33].view(11, 3).expand(2, 11, 3)
    ),
    **{
        f"{name} along {dim}": lambda a, b, name=name, dim=dim: getattr(torch, name)(a, dim, keepdim=dim == 0)
        for name in ("sum", "mean", "amax", "amin", "any", "all", "logsumexp")
        for dim in (0, -1, (0, 1))
    },
    **{name: lambda a, b, f=f: f(a) for name, f in by_name("sum mean max min any all").items()},
    "sum in another dtype": lambda a, b: a.sum(1, dtype=torch.float64),
    "any along no axis": lambda a, b: a.any(()),
    **{f"norm {p}": lambda a, b, p=p: torch.linalg.vector_norm(a, p, dim=1) + a.norm(p) for p in (1, 2, math.inf)},
    **{f"softmax along {dim}": lambda a, b, dim=dim: a.softmax(dim) for dim in (0, -1)},
    **{f"log_softmax along {dim}": lambda a, b, dim=dim: a.log_softmax(dim) for dim in (0, -1)},
}


def indices(x, count):
    """Whole numbers below `count` that are data. Some repeat."""
    return x.detach().double().abs().long().clamp(max=count - 1)


INDEXING = {
    "slices": lambda a, b: a[1:4, -7:] * b[:3, 2:9],
    "slices with steps": lambda a, b: a[::2, 1::3] * b[2:, :8:2],
    "slices past the end": lambda a, b: a[3:99, -99:2],
    "overlapping slices": lambda a, b: a[:, 1:] * a[:, :-1],
    "a slice of merged axes": lambda a, b: a.t().flatten()[3:40:2],
    "select": lambda a, b: a[2] * b[-1] * a[:, -3, None],
    "one entry": lambda a, b: a[1, 2] * b[-1, -1],
    "unbind": lambda a, b: a.unbind()[3][:5] * b.unbind(-1)[7],
    "split": lambda a, b: a.split(4, 1)[2] * b.split([2, 3, 6], -1)[1],
    "unsafe_split": lambda a, b: a.unsafe_split(2)[1] * b.unsafe_chunk(3)[0],
    "windows that overlap": lambda a, b: a.unfold(1, 4, 2),
    "windows with gaps": lambda a, b: a.unfold(-1, 2, 4),
    "windows in two dimensions": lambda a, b: a.unfold(0, 3, 1).unfold(1, 3, 2),
    "one window": lambda a, b: a.unfold(0, 5, 1),
    "flip": lambda a, b: a.flip(1) * b.flip(0, -1),
    "steps along an axis of size 1": lambda a, b: a[:1].flip(0) * b[:, :1][:, ::2],
    **{f"cat along {dim}": lambda a, b, dim=dim: torch.cat([a, b, a], dim) for dim in (0, -1)},
    **{f"stack along {dim}": lambda a, b, dim=dim: torch.stack([a, b], dim) for dim in (0, 1, -1)},
    "cat of two dtypes": lambda a, b: torch.cat([a > 0, b[:2]]),
    "slices of a cat": lambda a, b: (whole := torch.cat([a, b], 1))[:, 8:14] * whole[:, 12:18],
    "vectors split elsewhere": lambda a, b: torch.cat([a[0], b[:, 0]]).split(6)[1],
    "padding": lambda a, b: functional.pad(a, (2, 1, 0, 3)),
    "padding with a number": lambda a, b: functional.pad(a, (1, 2, 1, 0), value=-2.5),
    "padding that crops": lambda a, b: functional.pad(a, (-2, 3, 1, -1), value=1),
    "embedding": lambda a, b: functional.embedding(indices(b, 5), a),
    "embedding with padding": lambda a, b: functional.embedding(indices(b[0], 5), a, padding_idx=1),
    "embedding of one index": lambda a, b: functional.embedding(indices(b[0, 0], 5), a),
    **{f"gather along {dim}": lambda a, b, dim=dim: a.gather(dim, indices(b, a.shape[dim])) for dim in (0, -1)},
    "gather of one column": lambda a, b: a.gather(1, indices(b[:, :1], 11)),
    **{f"scatter_add along {dim}": lambda a, b, dim=dim: a.scatter_add(dim, indices(b, 5), b) for dim in (0, -1)},
}
ON_MATRICES = STRUCTURAL | INDEXING
CASES = UNARY | BINARY | ON_MATRICES
# These subtract numbers of about 1, so torch's own result is no more exact than that.
CANCELLING = ("gelu", "gelu by tanh", "hardsigmoid", "lerp", "lerp by a tensor", "addcmul", "add with alpha")
# Torch's own sign of the larger of 0 and -0 depends on the tensor's length.
ANY_ZERO = ("max", "min", "clamp", "relu")
# So does the slope that these have at NaN.
ANY_SLOPE_AT_NAN = ("relu6", "elu", "selu", "hardtanh", "hardswish")


@pytest.fixture(autouse=True)
def torchs_own_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its GELU of infinity is NaN


def operands(name, dtype):
    """Every pair of special values meets in an elementwise case."""
    values = torch.tensor(REALS if dtype in FLOATS else WHOLE, dtype=torch.float64)
    if name not in ON_MATRICES:
        return values.to(dtype)[:, None], values.to(dtype)
    a, b = 3 * torch.randn(2, 5, 11, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return a.to(dtype), b.to(dtype)


def call(name, a, b):
    return UNARY[name](a) if name in UNARY else CASES[name](a, b)


def torch_takes(name, a, b):
    try:
        call(name, a, b)
    except (RuntimeError, TypeError, AttributeError):
        return False
    return True


def with_gradients(name, a, b):
    with torch.enable_grad():
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        result = call(name, a, b)
        if not result.requires_grad:
            return {"result": result}
        # Equal slopes would hide one that goes back to the wrong place.
        uneven = torch.linspace(0.5, 1, result.numel(), dtype=result.dtype).view_as(result) if name in INDEXING else 1
        slopes = torch.autograd.grad(result, (a, b), torch.full_like(result, 0.7) * uneven, materialize_grads=True)
    return {"result": result.detach(), "slope_of_a": slopes[0], "slope_of_b": slopes[1]}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_operation_in_every_dtype(name):
    tensors = {f"{side}_{dtype}": x for dtype in DTYPES for side, x in zip("ab", operands(name, dtype), strict=True)}
    pairs = product(DTYPES, DTYPES) if name in BINARY else zip(DTYPES, DTYPES, strict=True)
    pairs = [(f"a_{a}", f"b_{b}") for a, b in pairs]
    if name in BINARY:  # a number, and a tensor of no dimensions, count for less in torch's choice of a dtype
        tensors["alone"] = torch.tensor(1.1, dtype=torch.float64)
        pairs += [(f"a_{dtype}", b) for dtype in DTYPES for b in (True, 3, 2.5, -0.0, "alone")]
    pairs = [(a, b) for a, b in pairs if torch_takes(name, tensors[a], tensors.get(b, b))]
    assert pairs

    def function(**given):
        return {f"{a} with {b}": call(name, given[a], given.get(b, b)) for a, b in pairs}

    floor = 25 if name in ON_MATRICES else float(name in CANCELLING)
    signed_zeros = not floor and not any(word in name for word in ANY_ZERO)
    assert_matches_torch(function, tensors, floor=floor, signed_zeros=signed_zeros)


@pytest.mark.parametrize("tiling", [ALONG_ENTRIES, ACROSS_LANES], ids=["along entries", "across lanes"])
@pytest.mark.parametrize("name", [name for name in CASES if torch_takes(name, *operands(name, torch.float64))])
def test_an_operation_and_its_backward_pass(name, tiling):
    tensors = {}
    for dtype in FLOATS:
        a, b = torch.broadcast_tensors(*operands(name, dtype))
        a = a.nan_to_num(1, math.inf, -math.inf) if name.split()[0] in ANY_SLOPE_AT_NAN else a
        tensors |= {f"a_{dtype}": a.clone(), f"b_{dtype}": b.clone()}

    def function(**given):
        results = {dtype: with_gradients(name, given[f"a_{dtype}"], given[f"b_{dtype}"]) for dtype in FLOATS}
        return {f"{part} in {dtype}": x for dtype in FLOATS for part, x in results[dtype].items()}

    assert_matches_torch(function, tensors, tiling, floor=25 if name in ON_MATRICES else 1)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_reductions_pass_nan_and_infinity_on(special):
    a, b = operands("sum", torch.float64)
    a[1, 10] = a[4, 0] = a[3] = special
    refused_by_torch = {"binary_cross_entropy"} if math.isnan(special) else set()
    cases = {name: f for name, f in STRUCTURAL.items() if name not in refused_by_torch}
    assert_matches_torch(lambda a, b: {name: f(a, b) for name, f in cases.items()}, {"a": a, "b": b}, floor=25)


def test_every_cast():
    values = torch.tensor([0.0, -0.0, 0.7, -0.7, 1, 2.5, -2.5, 2**24 + 1, -(2**30), 1e-3], dtype=torch.float64)
    tensors = {str(dtype): values.to(dtype) for dtype in DTYPES} | {"large": torch.tensor([2**40 + 3, -(2**62) - 1])}

    def function(**given):
        return {f"{name} to {dtype}": x.to(dtype).double() for name, x in given.items() for dtype in DTYPES}

    assert_matches_torch(function, tensors, ulps=0, signed_zeros=True)


def joined_and_split(a, b):
    whole = torch.cat([a.flatten(), b.sum(0)])
    first, second = (whole / whole.norm() + whole.mean() - whole.abs().max()).split([55, 11])
    return {"a": first.view(5, 11), "second": second * 1}


def test_tensors_laid_end_to_end():
    assert_matches_torch(joined_and_split, dict(zip("ab", operands("sum", torch.float64), strict=True)), floor=25)


def test_every_entry_of_the_tables_has_a_case():
    seen = set()

    class Names(DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.overloadpacket.__name__
            seen.add(name if name.endswith("__") else name.removesuffix("_"))
            return func(*args, **(kwargs or {}))

    for name, dtype in product(CASES, (torch.float64, torch.int64)):
        if torch_takes(name, *(given := operands(name, dtype))):
            with Names():
                (with_gradients if dtype in FLOATS else call)(name, *given)
    given = operands("sum", torch.float64)
    with Names():
        joined_and_split(*given)
    tables = operations.ELEMENTWISE, operations.STRUCTURAL, operations.FILLED, operations.DECOMPOSED, indexing.INDEXING
    assert set().union(*tables) - seen == set()


@pytest.mark.parametrize("dtype", FLOATS)
def test_elementary_functions_hold_to_a_few_ulp(dtype):
    sizes = torch.cat([torch.logspace(-30, 8, 4000, dtype=dtype), torch.linspace(0, 12, 4000, dtype=dtype)])
    special = torch.tensor([math.nan, math.inf, 88.5, 89, 709.5, 710, 1e30], dtype=dtype)
    values, functions = torch.cat([sizes, special, -sizes, -special]), by_name("exp expm1 sigmoid tanh log log1p erf")
    functions |= by_name("sin cos")
    [found] = compiled(lambda x: {name: f(x) for name, f in functions.items()}, [{"x": values}])
    limits = torch.finfo(dtype)
    for name, function in functions.items():
        expected = function(values.double()).to(dtype)
        assert_same(found[name], expected, name, ulps=5, floor=limits.tiny / limits.eps / 5)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.asinh, "no version of asinh"),
        (lambda x: x.long() << 1, "no version of __lshift__"),
        (lambda x: x.round(decimals=1), "no version of round.. for these arguments"),
        (lambda x: x.div(2, rounding_mode="floor"), "division that rounds"),
        (lambda x: x.long() ** x.long(), "power only of floats"),
        (lambda x: x.half(), "no torch.float16"),
        (lambda x: x.view(torch.int64), "reads a tensor's bits"),
        (lambda x: x.max(1).values, "positions"),
        (lambda x: x.norm(3), "norms of order"),
        (lambda x: x - x.mean(0), "mixes the rows"),
        (lambda x: x - x.sum(0), "mixes the rows"),
        (lambda x: x @ x.t(), "mixes the rows"),
        (lambda x: x / len(x), "number of rows"),
        (lambda x: x[1:], "mixes the rows"),
        (lambda x: x[0], "mixes the rows"),
        (lambda x: x.flip(0), "mixes the rows"),
        (lambda x: x.split(2)[0], "mixes the rows"),
        (lambda x: x.unfold(0, 2, 1), "mixes the rows"),
        (lambda x: torch.cat([x, x]), "mixes the rows"),
        (lambda x: functional.pad(x, (0, 0, 1, 0)), "mixes the rows"),
        (lambda x: x.view(-1, 2, 3) * 2, "reshapes"),
        (lambda x: x.long() >> 32, "fixed number of places"),
        (lambda x: x.long() >> x.long(), "fixed number of places"),
        (lambda x: functional.embedding(x.long(), torch.ones(513, 2)), "more than 512 entries"),
        (lambda x: x.scatter_add(1, x[:, :2].long(), x), "scatters part"),
        (lambda x: x.mul_(2), "changes a tensor from outside"),
        (lambda x: [(y := x * 2).t().add_(1), y + 1][1], "through another view"),
        (lambda x: x + torch.rand_like(x), "random"),
        (lambda x: x * x.sum().item(), "depends on a tensor's values"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "depends on a tensor's values"),
    ],
)
def test_other_forms_are_refused_with_a_reason(function, reason):
    with pytest.raises(NotCompilable, match=reason):
        traced(lambda x: {"result": function(x)}, {"x": torch.ones(4, 6, dtype=torch.float64)}, ["x"])


@pytest.mark.parametrize("knots", [5, 6, 23, 29])
def test_an_axis_of_a_captured_tensor_is_never_taken_for_the_rows(knots):
    places = torch.linspace(-1, 1, knots, dtype=torch.float64)
    x = operands("sum", torch.float64)[0]
    assert_matches_torch(lambda x: {"y": (x.unsqueeze(-1) - places).abs().sum(-1)}, {"x": x}, with_rows=["x"])


@pytest.mark.parametrize("tiling", [ALONG_ENTRIES, ACROSS_LANES], ids=["along entries", "across lanes"])
def test_slices_and_joins_within_any_number_of_rows(tiling):
    def function(x):
        return {
            "joined": torch.cat([x, 2 * x[:, ::2]], 1).tanh(),
            "windows": functional.pad(x, (1, 1)).unfold(1, 3, 2).amax(-1),
            "picked": x.flip(1).gather(1, indices(x, 11)),
        }

    assert_matches_torch(function, {"x": operands("sum", torch.float64)[0]}, tiling, ["x"], floor=25)
