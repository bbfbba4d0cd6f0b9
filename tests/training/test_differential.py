"""Drawn training problems, by the compiled engine and by a plain torch loop. `make fuzz` draws more of them."""

import random
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import cycle
from unittest.mock import patch

import pytest
import torch

from retroprop.compiler.cpu import CpuMachine
from retroprop.compiler.placement import Placement
from retroprop.compiler.routine import Routine
from retroprop.compiler.tiles import Tiles
from retroprop.training import loop
from retroprop.training.engines.compiled.engine import CompiledEngine
from retroprop.training.engines.compiled.plan import Schedule
from tests.fuzzing import ROUNDS, SEED
from tests.training.differential import ACTIVATIONS, OPTIMIZERS, Case, same_bits

pytestmark = pytest.mark.slow
REGISTERS = [(16, 12), (32, 12), (64, 24)]
# The ranges of the layers' sizes, of the batch size and of the number of members, and what else is fixed.
# Each region lies well inside one of the kernel's schedules; "anything" also meets their borders.
REGIONS = {
    "tiny online": ([(1, 4), (2, 5), (1, 3)], (1, 1), (0, 0), {}),
    "wide online": ([(30, 90), (70, 150), (1, 9)], (1, 1), (0, 0), {}),
    "deferred updates": ([(30, 90), (20, 150), (1, 9)], (1, 1), (0, 0), {"optimizer": "sgd", "knob": "rates"}),
    "pairs of rows": ([(1, 40), (1, 40), (1, 5)], (2, 3), (0, 0), {}),
    "short batches": ([(1, 70), (1, 70), (1, 20), (1, 5)], (4, 15), (0, 0), {}),
    "batches": ([(1, 20), (1, 40), (1, 5)], (16, 100), (0, 0), {}),
    "long batches": ([(1, 8), (1, 9), (1, 3)], (265, 600), (0, 0), {}),
    "two parts": ([(38, 50), (40, 50), (1, 3)], (200, 264), (0, 0), {}),
    "two parts, long batches": ([(38, 50), (40, 50), (1, 3)], (265, 600), (0, 0), {}),
    "four parts": ([(100, 120), (100, 120), (1, 3)], (240, 600), (0, 0), {}),
    "shared weights": ([(100, 150), (150, 200), (1, 3)], (24, 60), (0, 0), {}),
    "shared weights, long batches": ([(300, 330), (300, 330), (1, 3)], (265, 400), (0, 0), {}),
    "lanes online": ([(1, 9), (1, 12), (1, 4)], (1, 1), (2, 70), {}),
    "lanes in batches": ([(1, 9), (1, 12), (1, 4)], (2, 12), (2, 70), {}),
    "lanes in long batches": ([(1, 9), (1, 12), (1, 4)], (13, 40), (2, 70), {}),
    "wide members": ([(25, 40), (25, 40), (1, 4)], (1, 20), (2, 4), {}),
    "anything": ([(1, 150), (1, 150), (1, 40)], (1, 300), (0, 2), {}),
    "one layer": ([(1, 300), (1, 9)], (1, 9), (0, 3), {"frozen": False}),
    "perceptron": ([(2, 30), (1, 1)], (1, 3), (0, 0), {"loss": "perceptron", "frozen": False, "epochs": 1}),
    "source online": ([(1, 90), (1, 40), (1, 5)], (1, 1), (0, 0), {"source": True}),
    "source in batches": ([(1, 40), (1, 40), (1, 5)], (2, 70), (0, 2), {"source": True}),
    "source in lanes": ([(1, 9), (1, 12), (1, 4)], (1, 3), (2, 70), {"source": True}),
    "own rule": ([(1, 40), (1, 40), (1, 5)], (1, 20), (0, 20), {"own_rule": True}),
    "deep": (
        [(3, 4)] * 34,
        (2, 9),
        (0, 0),
        {"activation": "tanh", "optimizer": "sgd", "dtype": torch.float64, "feedback": "exact"},
    ),
}
OPTIONS = {
    "dtype": [torch.float32, torch.float64],
    "method": ["delta", "autograd"],
    "optimizer": list(OPTIMIZERS),
    "activation": list(ACTIVATIONS),
    "loss": ["squared", "huber", "hinge", "binary_cross_entropy", "cross_entropy"],
    "bias": [True, True, False],
    "frozen": [False, False, True],
    "weighted": [False, True],
    "order": ["own", "shared", "fixed"],
    "validation": [None, "rows", "masks"],
    "threads": [2, 3, 4],
    "registers": REGISTERS,
    "feedback": ["exact", "exact", "random", "direct", "sign"],
    "knob": [None, None, "rates", "l1", "clip_norm"],
    "own_tables": [False, True],
}


def drawn_cases(region, round_):
    """Each option's values are dealt in a drawn order, so that a region meets as many as it can with any seed."""
    draw, (sizes, batch_sizes, members, fixed) = random.Random(f"{SEED} {region} {round_}"), REGIONS[region]
    decks = {name: cycle(draw.sample(values, len(values))) for name, values in OPTIONS.items()}
    for _ in range(1 if region == "deep" else 3):
        batch_size, options = draw.randint(*batch_sizes), {name: next(deck) for name, deck in decks.items()}
        rows = draw.randint(batch_size + 3, 2 * batch_size + 12)
        shape = tuple(draw.randint(*size) for size in sizes)
        yield allowed(Case(shape, rows, batch_size, draw.randint(*members), draw.getrandbits(32), **options | fixed))


def allowed(case):
    case = replace(case, own_tables=case.own_tables and case.members > 0 and not case.source)
    if case.source or case.own_rule:
        case = replace(case, weighted=False, validation=case.validation and "rows")
    if case.source:
        loss = case.loss if case.loss in ("huber", "binary_cross_entropy") else "squared"
        case = replace(case, rows=case.rows - case.rows % case.batch_size, loss=loss)
    if case.knob == "l1" or case.feedback == "sign":
        case = replace(case, dtype=torch.float64)  # they take a weight's sign
    if case.validation == "masks" and not case.members:
        case = replace(case, validation="rows")
    if case.loss == "cross_entropy" and case.sizes[-1] == 1:
        case = replace(case, loss="squared")
    if case.optimizer == "rprop" or case.activation == "relu" or case.loss in ("perceptron", "hinge"):
        case = replace(case, dtype=torch.float64)  # in float32, rounding would now and then flip a sign
    return replace(case, optimizer="sgd") if case.loss == "perceptron" else case


@pytest.mark.parametrize("round_", range(ROUNDS))
@pytest.mark.parametrize("region", REGIONS)
def test_the_kernel_matches_a_plain_loop_on_any_number_of_threads(region, round_):
    for case in drawn_cases(region, round_):
        case.assert_right_on_any_number_of_threads()


@pytest.mark.parametrize("region", ["deferred updates", "long batches", "four parts", "lanes in long batches"])
def test_where_a_chunk_ends_changes_no_bit(region, monkeypatch):
    expected = {case: case.by_the_kernel(1) for case in drawn_cases(region, 0)}
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 0)  # each chunk is then one micro-batch
    for case, outcomes in expected.items():
        assert same_bits(case.by_the_kernel(1), outcomes), case


@cache
def engines():
    """Those of the first round, each with its case."""
    found, create = [], CompiledEngine.__init__
    for case in (case for region in REGIONS for case in drawn_cases(region, 0)):

        def record(engine, *given, case=case):
            create(engine, *given)
            found.append((case, engine))

        with patch.object(CompiledEngine, "__init__", record):
            case.by_the_kernel(1)
    return list({engine.plan.description: (case, engine) for case, engine in found}.values())


def test_the_cases_reach_every_schedule():
    schedules = [engine.plan.schedule for _, engine in engines()]
    for field in set(Schedule._fields) - {"cuda", "fixed_rows"}:  # see test_cuda.py and test_differential_modules.py
        assert len({getattr(schedule, field) for schedule in schedules}) > 1, f"no case varies {field}"
    alone = [schedule for schedule in schedules if schedule.tiling.lanes == 1]
    lanes = [schedule for schedule in schedules if schedule.tiling.lanes > 1]
    both = {False, True}
    assert {s.defers for s in alone if s.online} == both
    assert {s.accumulates for s in alone if not s.team and not s.online} == both
    assert {s.parts for s in alone if s.team} == {0, 2, 4}
    assert {(s.parts > 0, s.accumulates) for s in alone if s.team} == {(a, b) for a in both for b in both}
    assert {s.tiling.rows_width for s in alone} >= {2, 4, 8}
    for sort in [(True, False), (False, False), (False, True)]:
        own = [s for s in lanes if (s.online, s.accumulates) == sort]
        assert {s.own_orders for s in own} == {s.validation_weighted for s in own} == both
    assert any(engine.problem.population and engine.lanes == 1 for _, engine in engines())
    assert {s.tiling.width * getattr(torch, s.real).itemsize for s in alone} == {size for size, _ in REGISTERS}


def test_the_cases_reach_both_sides_of_the_compilers_thresholds(monkeypatch):
    seen = defaultdict(set)

    def watch(owner, name, note):
        original = getattr(owner, name)

        def watched(self, *given, **named):
            result = original(self, *given, **named)
            for key, value in note(self, result).items():
                seen[key].add(value)
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(Tiles, "write", lambda tiles, _: {"unrolls": tiles._unrolls} if tiles.tiling.unrolls else {})
    watch(Placement, "across", lambda _, axis: {"sums along its vectors": axis is not None})
    watch(Routine, "run", lambda routine, _: {"defers": bool(routine._pending)})
    watch(CpuMachine, "workspace", lambda m, array: {"on the stack": f"{array.handle} = alloca" in "".join(m._entry)})
    for _, engine in engines():
        seen["compiled apart"].add("@routine" in engine.program._cpu_machine().module_text())
        for layout in engine.plan.layouts:
            if len(layout.shape) == 2 and layout.width > 1:
                seen["panels"].add(layout.panels > 1)
                seen["vectors along the inputs"].add(layout.axis == 1)
    assert len(seen) == 7
    assert [name for name, sides in seen.items() if sides != {False, True}] == []
