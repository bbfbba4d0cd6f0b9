"""Generated chains of slices, joins and reshapes, with their backward passes, against torch."""

import math
import random

import pytest
import torch
from torch.nn import functional

from retroprop.compiler.layout import Tiling
from tests.compiler.harness import assert_same, compiled
from tests.fuzzing import ROUNDS, SEED

MOST_ENTRIES, MOST_DIMENSIONS = 1500, 4


def drawn_step(draw, shape):
    """The text of an expression in x."""
    rank, dim = len(shape), draw.randrange(len(shape))
    size, before, entries = shape[dim], ":, " * dim, math.prod(shape)
    start, step = draw.randrange(size), draw.randint(1, 3)
    factor = draw.choice([n for n in range(1, entries + 1) if entries % n == 0])
    widths = [draw.randint(-(size > 2), 2) for _ in range(2)]
    return draw.choice(
        [
            f"x[{before}{start}:{draw.randint(start + 1, size)}:{step}]",
            f"x.select({dim}, {start}).unsqueeze({draw.randrange(rank)})",
            f"x.split({start + 1}, {dim})[-1]",
            f"x.flip({dim})",
            f"x.permute({draw.sample(range(rank), rank)})",
            f"x.reshape({factor}, -1)",
            f"x.flatten({draw.randint(0, dim)}, {dim})",
            f"x.unfold({dim}, {start + 1}, {step})",
            f"x.unsqueeze({dim}).expand({[*shape[:dim], 2, *shape[dim:]]})",
            f"torch.cat([x.narrow({dim}, {start}, {size - start}).sin(), x], {dim})",
            f"torch.stack([x, x.flip({dim})], {draw.randint(0, rank)})",
            f"functional.pad(x, {[0, 0] * (rank - 1 - dim) + widths}, value={draw.choice([0, 0, 0.5])})",
            f"x * x.flip({dim})",
            f"x + x.narrow({dim}, {start}, 1)",
            f"x.mean({dim}, keepdim=True)",
            "(x @ x.mT / x.shape[-1])" if rank > 1 else "x.tanh()",
            "x.tanh()",
        ]
    )


def applied(step, x):
    return eval(step, {"torch": torch, "functional": functional, "x": x})


def drawn_tiling(draw):
    """As a module has them."""
    unrolls, accumulators = draw.random() < 0.3, draw.choice([12, 24])
    if draw.random() < 0.25:
        return Tiling(1, 4, accumulators, 8, 8, 1, unrolls, panelled=False)
    return Tiling(draw.choice([2, 4, 8, 16]), 1, accumulators, 4, 8, 1, unrolls, panelled=False)


@pytest.mark.parametrize("number", range(60 * ROUNDS))
def test_a_generated_chain(number):
    draw = random.Random(f"{SEED} {number}")
    shape = [draw.choice([1, 2, 3, 4, 6, 9, 17]) for _ in range(draw.randint(1, 3))]
    tiling, dtype = drawn_tiling(draw), draw.choice([torch.float32, torch.float64])
    steps, end = [], torch.zeros(shape)
    for _ in range(draw.randint(2, 7)):
        after = applied(step := drawn_step(draw, end.shape), end)
        if after.numel() <= MOST_ENTRIES and after.ndim <= MOST_DIMENSIONS:
            steps, end = [*steps, step], after
    print(shape, tiling, dtype, *steps, sep="\n")

    def function(x, e):
        with torch.enable_grad():
            result = x = x.detach().requires_grad_()
            for step in steps:
                result = applied(step, result)
            return {"result": result.detach(), "slope": torch.autograd.grad(result, x, e)[0]}

    generator = torch.Generator().manual_seed(number)
    members = [
        {name: torch.rand(own, generator=generator, dtype=dtype) for name, own in (("x", shape), ("e", end.shape))}
        for _ in range(tiling.lanes)
    ]
    for given, found in zip(members, compiled(function, members, tiling), strict=True):
        for name, expected in function(**given).items():
            assert_same(found[name], expected, name, ulps=64, floor=max(1, expected.abs().max().item()))
