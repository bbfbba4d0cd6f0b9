"""Drawn modules, by the compiled engine and by a plain torch loop. `make fuzz` draws more of them."""

import random
from dataclasses import replace
from functools import cache
from itertools import cycle
from unittest.mock import patch

import pytest
import torch

from retroprop.training import loop
from retroprop.training.engines.compiled import plan
from retroprop.training.engines.compiled.engine import CompiledEngine
from tests.fuzzing import ROUNDS, SEED
from tests.training.differential import OPTIMIZERS, same_bits
from tests.training.differential_modules import LOSSES, MODULES, SMALL_TEAM_WORK, ModuleCase

pytestmark = pytest.mark.slow
SMALL, WIDE, WIDEST = [(2, 4), (3, 5), (2, 3)], [(60, 70), (90, 100), (2, 3)], [(150, 160), (200, 210), (2, 3)]
AS_SHIPPED = {"module": "tied", "team_work": plan.MODULE_TEAM_WORK, "registers": (64, 24), "frozen": False}
AVX2 = {"registers": (32, 12)}
# The ranges of the module's sizes, of the batch size, of the last batch's size and of the number of members,
# and what else is fixed.
REGIONS = {
    "online": (SMALL, (1, 1), (1, 1), (0, 0), {}),
    "rows side by side": (SMALL, (7, 7), (1, 6), (0, 0), {}),
    "vectors along the rows": (SMALL, (8, 8), (7, 7), (0, 0), {}),
    "a short step": (SMALL, (8, 8), (7, 7), (0, 0), {"module": "tied"}),
    "long batches": (SMALL, (17, 70), (8, 16), (0, 0), {}),
    "a team": (WIDE, (33, 70), (1, 32), (0, 0), {"module": "tied"}),
    "a team on images": ([(2, 3), (8, 9), (2, 3)], (33, 70), (8, 32), (0, 0), {"module": "convolution"} | AVX2),
    "too few rows for a team": (WIDEST, (7, 7), (7, 7), (0, 0), {"module": "tied"} | AVX2),
    "a team that sums its rows": (WIDEST, (33, 40), (9, 9), (0, 0), {"module": "centred"}),
    "rows that a team cannot part": (WIDEST, (33, 40), (9, 9), (0, 0), {"module": "mirrored"}),
    "too little work for a team": (WIDE, (33, 70), (1, 32), (0, 0), AS_SHIPPED),
    "enough work for a team": ([(210, 220), (240, 250), (2, 3)], (64, 70), (32, 32), (0, 0), AS_SHIPPED),
    "lanes online": (SMALL, (1, 1), (1, 1), (2, 70), {}),
    "lanes in batches": (SMALL, (7, 7), (1, 7), (2, 70), {}),
    "fewer lanes": ([(20, 20), (24, 24), (2, 2)], (2, 2), (2, 2), (9, 40), {"module": "tied"} | AVX2),
    "members in long batches": (SMALL, (8, 8), (1, 8), (2, 4), {}),
    "wide members": (WIDE, (2, 7), (1, 2), (2, 4), {"module": "tied"}),
}
OPTIONS = {
    "module": list(MODULES),
    "optimizer": [name for name in OPTIMIZERS if name != "rprop"],  # rounding decides the sign of a slope that is 0
    "loss": list(LOSSES),
    "frozen": [False, False, True],
    "weighted": [False, True, True],
    "order": ["own", "shared", "fixed"],
    "validation": [None, "rows", "masks"],
    "threads": [2, 3, 4],
    "registers": [(16, 12), (32, 12), (64, 24)],
}


def drawn_cases(region, round_):
    """A region meets both dtypes and both ways."""
    draw, (sizes, batch_sizes, last, members, fixed) = random.Random(f"{SEED} {region} {round_}"), REGIONS[region]
    decks = {name: cycle(draw.sample(values, len(values))) for name, values in OPTIONS.items()}
    for dtype, method in zip([torch.float32, torch.float64], draw.sample(["delta", "autograd"], 2), strict=True):
        batch_size, options = draw.randint(*batch_sizes), {name: next(deck) for name, deck in decks.items()}
        rows = batch_size * (1 + 6 // batch_size) + draw.randint(*last)
        shape, options = tuple(draw.randint(*size) for size in sizes), options | fixed | {"method": method}
        yield allowed(
            ModuleCase(shape, rows, batch_size, draw.randint(*members), draw.getrandbits(31), dtype, **options)
        )


def allowed(case):
    """Row weights and masks need a loss for each row, and rows that do not affect each other."""
    by_rows = isinstance(LOSSES[case.loss][0], str) and case.module not in ("centred", "mirrored")
    if case.validation == "masks" and not (case.members and by_rows):
        case = replace(case, validation="rows")
    return replace(case, weighted=case.weighted and by_rows)


@pytest.mark.parametrize("round_", range(ROUNDS))
@pytest.mark.parametrize("region", REGIONS)
def test_the_kernel_matches_a_plain_loop_on_any_number_of_threads(region, round_):
    for case in drawn_cases(region, round_):
        case.assert_right_on_any_number_of_threads()


@pytest.mark.parametrize("region", ["vectors along the rows", "a team", "lanes in batches"])
def test_where_a_chunk_ends_changes_no_bit(region, monkeypatch):
    expected = {case: case.by_the_kernel(1) for case in drawn_cases(region, 0)}
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 0)
    for case, outcomes in expected.items():
        assert same_bits(case.by_the_kernel(1), outcomes), case


@cache
def plans(region):
    """Those of the first round."""
    found, create = [], CompiledEngine.__init__

    def record(engine, *given):
        create(engine, *given)
        found.append(engine.plan)

    for case in drawn_cases(region, 0):
        with patch.object(CompiledEngine, "__init__", record):
            case.by_the_kernel(1)
    return found


def test_the_regions_lie_on_both_sides_of_each_threshold():
    def each(region, note):
        return {note(own) for own in plans(region)}

    def sizes_along_rows(own):
        return tuple(own.table_layout(step.rows, 2).along_rows for step in own.variants("step"))

    def is_long(own):
        return own.placement(own.variants("step")[0]).total_cost >= SMALL_TEAM_WORK

    assert all(own.schedule.fixed_rows for region in REGIONS for own in plans(region))
    assert each("online", lambda own: own.schedule.online) == {True}
    assert each("rows side by side", sizes_along_rows) == {(False, False)}
    assert each("vectors along the rows", sizes_along_rows) == {(True, False)}
    assert each("long batches", sizes_along_rows) == {(True, True)}
    for region, expected in {
        "a short step": (False, False),
        "a team": (True, True),
        "a team on images": (True, True),
        "a team that sums its rows": (True, True),
        "too little work for a team": (True, False),
        "enough work for a team": (True, True),
        "too few rows for a team": (True, False),
        "rows that a team cannot part": (True, False),
    }.items():
        assert each(region, lambda own: (is_long(own), own.schedule.team)) == {expected}, region
    for region in ("lanes online", "lanes in batches", "fewer lanes", "members in long batches", "wide members"):
        assert each(region, lambda own: own.schedule.tiling.lanes > 1) == {"lanes" in region}, region
    assert each("fewer lanes", lambda own: own.schedule.tiling.lanes * plan.BYTES[own.schedule.real] < 4 * 32) == {True}
