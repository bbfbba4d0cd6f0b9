"""Reads sweep folders of format version 1.

Their blocks have no checksum, their losses are running means, and their scores come from a sample of the rows.
So their nets are measured again.
"""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from retroprop.formulas.losses import Loss
from retroprop.formulas.schedules import rate_factors
from retroprop.formulas.updates import Settings, UpdateRule
from retroprop.training.measures import measure
from retroprop.training.own_code import own_code
from retroprop.training.problem import Problem
from retroprop.training.state import CONVERGED
from retroprop.training.sweeps.blocks import Outcome
from retroprop.training.sweeps.grid import Grid

_COUNTERS_AT_THE_START = (1.0, 1.0, 0.0, 0.0, 0.0, math.nan, math.nan, math.inf, 0.0, 0.0, 0.0, 0.0, 0.0)


def facts(grid: Grid) -> tuple[list[Any], list[Any]]:
    """What that version's fingerprint is a digest of: facts, and arrays."""
    replicates = grid.replicates
    found: list[Any] = [(grid.settings[0].origin.init, replicates.size)]
    arrays = [replicates.seeds, replicates.starts, replicates.row_weights, replicates.held_out]
    arrays += [*grid.data.training, *(grid.data.validation or ())]
    for _, config, labels, *_ in grid.settings:
        labels = {
            key: re.sub(r" #\d+$", "", value) if isinstance(value, str) else value for key, value in labels.items()
        }
        options = (config.epochs, config.batch_size, config.shuffle, config.shuffle_seed, config.engine)
        found.append((labels, options, (*config.settings(validates=True)[:6], *_COUNTERS_AT_THE_START)))
    for problem, config, *_ in grid.kinds:
        rule = re.sub(r"^(LevenbergMarquardt|RandomSearch)\(", "Search(", repr(config.rule))
        found.append(_Text(f"({problem.architecture!r}, {config.loss!r}, {rule}, {problem.device.type!r})"))
        arrays += [rate_factors(config.schedule, range(config.epochs if config.schedule else 0)), *_probes(problem)]
    return found, arrays


class _Text(str):
    __repr__ = str.__str__


def _probes(problem: Problem) -> list[torch.Tensor]:
    if problem.module or not isinstance(problem.config.loss, Loss):  # that version had no such sweep
        return []
    s = torch.linspace(-6, 6, 24, dtype=torch.float64, device="cpu")[None]
    y, values = torch.linspace(0, 1, 24, dtype=torch.float64, device="cpu")[None], []
    by_hand, loss, rule = problem.config.method == "delta", problem.config.loss, problem.config.rule
    for layer in problem.layers.layers:
        values.append(a := layer.activation.value(s))
        values += [layer.activation.pass_back(s, a, y)] if by_hand else []
    values += [loss.value(y.flip(1), y)] + ([loss.slope(y.flip(1), y)] if by_hand else [])
    if isinstance(rule, UpdateRule):
        values += rule.apply(s, y - 0.5, Settings(*y[0, 1:5]), *[y] * rule.memory)
    return [torch.as_tensor(value, device="cpu").float() for value in values]


def read_block(path: Path, grid: Grid, seen: np.ndarray) -> Outcome:
    """Leaves out the members already `seen`, and those whose nets never reached the target that they stopped at."""
    try:
        with safetensors.safe_open(path, "np") as file:
            columns, notes = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
        members, weights, curves = (columns.pop(name) for name in ("members", "weights", "curves"))
        block = grid.block(members)
        state, has_curve = block.starting_state(), np.flatnonzero(block.has_curve)
        trained = torch.from_numpy(weights).to(state.weights).reshape(state.weights.shape)
    except (safetensors.SafetensorError, LookupError, RuntimeError) as error:
        raise ValueError(f"{str(path)!r} is damaged") from error
    # That version could mistake an edited formula for the old one, and it drew frozen weights anew.
    if not seen[members].all() and (own_code(block.problem) or block.start.frozen is not None):
        raise ValueError(f"{str(path)!r} is of a version that did not record your own formulas or frozen weights")
    columns |= measure(block.problem, notes["engine"], state, trained, block.scoring)
    target = block.problem.config.target_loss
    false_claim = (columns["status"] == CONVERGED) & (columns["loss"] > (math.inf if target is None else target))
    state.counters.status[:], state.counters.epochs[:] = columns["status"], columns["epochs"]
    columns["status"] = state.status_at(columns["loss"]).astype(np.int8)
    taken = ~seen[members] & ~false_claim
    columns = {name: values[taken] for name, values in columns.items()}
    return Outcome(members[taken], weights[taken], columns, curves[taken[has_curve]], notes["engine"], notes["note"])
