"""Generated graphs against torch. Each is a random program, which a failure prints."""

import random

import pytest
import torch

from retroprop.compiler.layout import Tiling
from tests.compiler.harness import MOST_ROWS, assert_same, compiled
from tests.fuzzing import ROUNDS, SEED

# No step magnifies rounding much. Comparisons read only the inputs, which both sides have to the last bit.
UNARY = ["{}.tanh()", "{}.sigmoid()", "{}.sin()", "-{}", "{}.abs()", "{}.relu()", "0.3 * {}", "(1 - {})", "{} / 2"]
UNARY += ["{}.clamp(-0.4, 0.7)", "({}.square() + 1).log()", "(-{}.abs()).exp()", "{}.clone().mul_(0.5)"]
BINARY = ["{} + {}", "{} - {}", "{} * {}", "{} / (2 + {}.abs())", "torch.maximum({}, {})", "torch.lerp({}, {}, 0.25)"]
ON_INPUTS = ["torch.where({} > 0, {}, 0.5)", "({} < 0.2) * {}", "(3 * {}).long() * {} / 3"]
REDUCTIONS = ["sum", "amax", "amin", "logsumexp"]


class Program:
    """Each tensor's axes are letters, of which "r" is the rows. A later letter may have an earlier one's length."""

    def __init__(self, draw):
        self.draw, self.lines = draw, []
        self.sizes = {letter: draw.choice([1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 40]) for letter in "ijk"}
        self.sizes["r"] = draw.randint(2, MOST_ROWS)
        forms = ["ri", "rj", "r", "ij", "ji", "ii", "jk", "ik", "i", "j", "k", "", "ijk"]
        self.axes = {f"x{number}": draw.choice(forms) for number in range(draw.randint(3, 7))}
        self.inputs, self.summed = dict(self.axes), set()  # the second holds what needs a sum over the rows
        steps = [self.unary, self.binary, self.binary, self.transpose, self.reduce, self.product, self.product]
        for _ in range(draw.randint(4, 25)):
            draw.choice(steps)(self.pick(), self.pick())
        results = {f"y{number}": self.pick() for number in range(2)}
        for name, axes in self.inputs.items():
            if "r" not in axes and draw.random() < 0.7:
                results[name] = draw.choice([other for other in self.axes if self.axes[other] == axes])
        self.lines.append(f"results = dict({', '.join(f'{name}={value}' for name, value in results.items())})")

    def pick(self):
        return self.draw.choice(list(self.axes)[self.draw.choice([0, -4]) :])

    def add(self, text, axes, *operands, sums_rows=False):
        needs_sum = sums_rows or not self.summed.isdisjoint(operands)
        if not self.summed.isdisjoint(operands) and any("r" in self.axes[operand] for operand in operands):
            return
        self.axes[name := f"v{len(self.lines)}"] = axes
        self.lines.append(f"{name} = {text}")
        if needs_sum:
            self.summed.add(name)

    def aligned(self, name, axes):
        own = self.axes[name]
        text = f"{name}.permute({sorted(range(len(own)), key=lambda k: axes.index(own[k]))})"
        return text + "".join(f".unsqueeze({k})" for k, letter in enumerate(axes) if letter not in own)

    def unary(self, a, _):
        self.add(self.draw.choice(UNARY).format(a), self.axes[a], a)

    def binary(self, a, b):
        first, second = self.axes[a], self.axes[b]
        form = self.draw.choice(BINARY + ON_INPUTS * (a in self.inputs))
        if first.endswith(second):
            self.add(form.format(a, b), first, a, b)
        elif len(set(first)) + len(set(second)) == len(first + second) and len(set(first + second)) <= 3:
            axes = "".join(dict.fromkeys(first + second))
            self.add(form.format(self.aligned(a, axes), self.aligned(b, axes)), axes, a, b)

    def transpose(self, a, _):
        order = self.draw.sample(range(len(self.axes[a])), len(self.axes[a]))
        self.add(f"{a}.permute({order})", "".join(self.axes[a][k] for k in order), a)

    def reduce(self, a, _):
        if not (axes := self.axes[a]):
            return
        dims = self.draw.sample(range(len(axes)), self.draw.randint(1, len(axes)))
        sums_rows = any(axes[k] == "r" for k in dims)
        name = self.draw.choice(REDUCTIONS[:3] if sums_rows else REDUCTIONS)
        kept = "".join(letter for k, letter in enumerate(axes) if k not in dims)
        self.add(f"{a}.{name}({dims})" + self.draw.choice([" / 8", ".tanh()"]), kept, a, sums_rows=sums_rows)

    def product(self, a, _):
        first = self.axes[a]
        partners = [b for b, axes in self.axes.items() if first and first[-1] in axes and len(axes) <= 2]
        if len(first) > 2 or not partners:
            return
        second = self.axes[b := self.draw.choice(partners)]
        text, second = (b, second) if second[0] == first[-1] else (f"{b}.t()", second[::-1])
        if (axes := first[:-1] + second[1:]) != "rr":
            self.add(f"{a} @ {text} / 4", axes, a, b, sums_rows=first[-1] == "r")

    def __call__(self, **tensors):
        exec("\n".join(self.lines), {"torch": torch}, tensors)
        return tensors["results"]

    def __str__(self):
        return "\n".join([str(self.sizes), str(self.inputs), *self.lines])


def drawn_tiling(draw):
    unrolls, accumulators = draw.random() < 0.5, draw.choice([12, 24])
    if draw.random() < 0.3:
        return Tiling(1, draw.choice([4, 16]), accumulators // 4, accumulators // 4, MOST_ROWS, 1, unrolls)
    width = draw.choice([2, 4, 8, 16])
    panel, rows_width = draw.choice([2, 4, 6]), min(width, draw.choice([2, 4, 8]))
    return Tiling(width, 1, accumulators, panel, MOST_ROWS, rows_width, unrolls)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(100 * ROUNDS))
def test_a_generated_graph(number):
    draw = random.Random(f"{SEED} {number}")
    program, tiling, dtype = Program(draw), drawn_tiling(draw), draw.choice([torch.float32, torch.float64])
    print(program, tiling, dtype, sep="\n")
    generator = torch.Generator().manual_seed(draw.getrandbits(32))

    def values(axes):
        return 2 * torch.rand([program.sizes[letter] for letter in axes], generator=generator, dtype=dtype) - 1

    members = [{name: values(axes) for name, axes in program.inputs.items()} for _ in range(tiling.lanes)]
    with_rows = [name for name, axes in program.inputs.items() if "r" in axes]
    for given, found in zip(members, compiled(program, members, tiling, with_rows), strict=True):
        for name, expected in (given | program(**given)).items():
            assert_same(found[name], expected, name, ulps=256, floor=max(1, expected.abs().max().item()))


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, v: {"a": b, "b": a},
        lambda a, b, v: {"a": a.t()},
        lambda a, b, v: {"a": a + a.t(), "b": b - a},
        lambda a, b, v: {"a": a @ b, "b": b @ a},
        lambda a, b, v: {"v": a @ v, "a": a * v},
        lambda a, b, v: {"a": a / a.sum(), "v": v - v.amax() + a.sum(0)},
    ],
)
def test_stores_take_effect_together(function, width):
    generator = torch.Generator().manual_seed(0)
    a, b, v = (torch.rand(shape, generator=generator, dtype=torch.float64) for shape in ((19, 19), (19, 19), (19,)))
    given = {"a": a, "b": b, "v": v}
    [found] = compiled(function, [given], Tiling(width, 1, 12, 2, MOST_ROWS, width, False))
    for name, expected in (given | function(**given)).items():
        assert_same(found[name], expected, name, floor=1)
