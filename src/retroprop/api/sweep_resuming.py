"""Going on from an earlier sweep."""

from dataclasses import replace
from typing import Any

import numpy as np

from retroprop.api.sweep_axes import values_of
from retroprop.training import resuming
from retroprop.training.sweeps.blocks import HISTORY, Place
from retroprop.training.sweeps.continuing import Earlier
from retroprop.training.sweeps.grid import Grid, Setting
from retroprop.training.sweeps.results import Results

_LENGTHS = {"epochs", "updates"}


def kept_options(earlier: dict[str, Any], grid: Grid, given: dict[str, Any]) -> dict[str, Any]:
    """Those of the earlier call that hold for a call with the `given` ones."""
    if "schedule" not in given and any(isinstance(own, str) for own in values_of(earlier.get("schedule"), "schedule")):
        raise ValueError("this sweep's schedule spanned its own epochs; to go on, give schedule= again, or None")
    replaced = _LENGTHS if given.keys() & _LENGTHS else set()
    kept = {name: value for name, value in earlier.items() if name not in replaced}
    if steps := [kind.config.steps_per_epoch for kind in grid.kinds if kind.config.steps_per_epoch]:
        kept.setdefault("steps_per_epoch", min(steps))  # its default would follow the new length
    return kept


def places_after(results: Results) -> list[Place]:
    if not results.ended.all():
        raise ValueError("this sweep was interrupted, and its members are not level; with folder=, a sweep goes on")
    if not results.can_go_on:
        raise ValueError(
            "this sweep's folder is of a version that kept no optimiser state; train it again to resume it"
        )
    return [setting.place.after(setting.problem) for setting in results.grid.settings]


def going_on(grid: Grid, results: Results) -> Grid:
    """The grid, with each member starting as it ended."""
    before = results.grid
    same_kinds = [numbers.tolist() for numbers in grid.settings_of_kinds] == [
        numbers.tolist() for numbers in before.settings_of_kinds
    ]
    if not (same_kinds and len(grid) == len(before) and np.array_equal(grid.replicates.seeds, before.replicates.seeds)):
        raise ValueError("resume= needs the same members: as many settings on each axis, and the same seeds")
    facts = []
    for new, old in zip(grid.kinds, before.kinds, strict=True):
        if new.problem.shapes != old.problem.shapes:
            raise ValueError(f"resume= is a sweep of other nets: {old.labels['layers']}, not {new.labels['layers']}")
        if new.config.optimizer != old.config.optimizer:
            raise ValueError(f"this sweep used {old.config.optimizer.name!r}; for another optimizer, use starts=")
        resuming.check_rate_goes_on(new.config, new.place.epoch)
        facts.append((_goal(grid, new) == _goal(before, old), _batches(new) == _batches(old)))
    settings = [
        setting if facts[grid.locate(np.array([k * grid.replicates.size]))[0]][1] else _at_an_epochs_start(setting)
        for k, setting in enumerate(grid.settings)
    ]
    # It holds the arrays alone, so that a long chain of sweeps does not keep them all alive.
    arrays = [{name: part for name, part in own.items() if not name.startswith(HISTORY)} for own in results.arrays]
    curves, epochs, locate = results.curves, tuple(before.curve_epochs.tolist()), grid.locate
    missing = np.full(len(epochs), np.nan, np.float32)

    def earlier(members: np.ndarray, has_curve: np.ndarray) -> Earlier:
        kind, places = locate(members)
        own = {name: part[places] for name, part in arrays[kind].items()}
        known = np.array([curves.get(member, missing) for member in members[has_curve].tolist()])
        return Earlier(own.pop("weights"), own, known.reshape(-1, len(epochs)), *facts[kind])

    return replace(grid, settings=settings, earlier=earlier, earlier_curve_epochs=epochs)


def _at_an_epochs_start(setting: Setting) -> Setting:
    return setting._replace(place=setting.place._replace(batch=0))


def _batches(setting: Setting) -> tuple[int, int]:
    return setting.problem.rows, setting.problem.batch_rows


def _goal(grid: Grid, setting: Setting) -> tuple:
    problem, config, own = setting.problem, setting.config, grid.own_rows.get(setting.problem)
    tables = (None if problem.stream else problem.training, problem.validation, own and own.own_training)
    masks = [None if part is None else part.numpy().tobytes() for part in grid.replicates[4:]]
    return config.loss, config.target_loss, config.patience, *map(resuming.digest, tables), *masks
