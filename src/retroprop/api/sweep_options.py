"""Checks a sweep's arguments and lays out its grid, before anything is trained."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import psutil
from torch import Tensor

from retroprop.api.sweep_axes import (
    axis_values,
    config_labels,
    configs_over,
    is_axis,
    kind_of,
    labels_of,
    take_axes,
    told_apart,
)
from retroprop.api.sweep_replicates import EACH_ITS_OWN, replicates_of, seed_array, with_seed_arrays
from retroprop.api.sweep_shapes import Shape, problem_of
from retroprop.networks.initialisation import check_init, checked_seed
from retroprop.training.engines.choice import choose_engine
from retroprop.training.engines.compiled.engine import CompiledEngine
from retroprop.training.problem import Data, Problem
from retroprop.training.records.request import Request
from retroprop.training.streams.given import Given, OwnTables
from retroprop.training.sweeps.blocks import Place
from retroprop.training.sweeps.grid import Grid, Setting, bytes_needed

MOST_SETTINGS = 250_000


def make_grid(
    shapes: list[Shape],
    rows: tuple[Any, Any, Any],
    like: Tensor,
    own: dict[str, Any],
    init: Any,
    init_scale: Any,
    options: dict[str, Any],
    places: Sequence[Place] = (),
) -> Grid:
    """`rows` is (x, y, validation). `own` holds the seeds, starts, row weights, validation masks and `own_tables`.

    The settings start from their `places`, if they have any.
    """
    inits, scales = _initialisations(shapes, init, init_scale, own["starts"] is not None)
    options = dict(options)
    shuffle_seeds = options.pop("shuffle_seed", EACH_ITS_OWN)
    if shuffle_seeds is not EACH_ITS_OWN and np.ndim(shuffle_seeds) == 0:
        options["shuffle_seed"] = checked_seed(shuffle_seeds, "shuffle_seed")
        shuffle_seeds = [options["shuffle_seed"]]
    axes = take_axes(options)
    count = len(shapes) * len(inits) * len(scales) * math.prod(map(len, axes.values()))
    if count > MOST_SETTINGS:
        raise ValueError(f"these axes make {count:,} settings, and the limit is {MOST_SETTINGS:,}; seeds have none")
    settings: list[Setting] = []
    own = dict(own)
    given = _given(shapes, *rows, options | axes, own.pop("own_tables", None))
    replicates, own_rows, shared = None, dict[Problem, Data](), dict[tuple, Given]()
    for shape, shape_labels in zip(shapes, _labels(shapes), strict=True):
        configs = [given.fitted(config, options | axes) for config in configs_over(shape.architecture, axes, options)]
        checked: dict[tuple, Data] = {}
        problems: dict[tuple, Problem] = {}
        labelled = zip(configs, config_labels(configs, axes), strict=True)
        for (config, labels), (start, init_label), scale in product(labelled, inits, scales):
            place = places[len(settings)] if len(settings) < len(places) else Place()
            # A loss decides what its targets look like, and a source is traced for its batches.
            key = (config.loss, *([config.batch_size, config.steps_per_epoch] if config.steps_per_epoch else []))
            if key not in checked:
                data = shared.get(key, given).data(shape.checker(config.loss, like), config, place.updates)
                if shape.architecture and type(given) is Given:  # so that shapes share one copy
                    shared[key] = Given(*data.training, data.validation)
                replicates = replicates or replicates_of(shapes, data, shuffle_seeds, **own)
                checked[key] = data._replace(row_weights=replicates.row_weights, held_out=replicates.held_out)
            assert replicates
            if not problems:
                _check_memory([shape.weight_count], replicates.size, like)
                shape = shape.with_starts(seed_array(replicates.seeds, "seeds")) if shape.origin.factory else shape
            data = checked[key]
            config = config.spanning(data.epoch_rows, place.epoch)
            if (kind := (kind_of(config), init_label)) not in problems:
                problem = problem_of(shape, config, data, like)
                own_orders = problem.population and (shuffle_seeds is EACH_ITS_OWN or len(shuffle_seeds) > 1)
                problems[kind] = _as_it_compiles(replace(problem, own_orders=own_orders), data)
                own_rows |= {problems[kind]: data} if data.own_training else {}
            labels = shape_labels | labels | ({"init": init_label} if is_axis(init) else {})
            origin = shape.origin._replace(init=start)
            settings.append(Setting(problems[kind], config, labels | {"init_scale": float(scale)}, origin, place))
    assert replicates
    kept = [s.problem.weight_count * (1 + s.config.rule.memory + s.config.keeps_best) for s in settings]
    _check_memory(kept, replicates.size, like)
    replicates = with_seed_arrays(replicates, bool(own_rows))
    return Grid(settings, replicates, data, own_rows=own_rows)


def _given(shapes: list[Shape], x: Any, y: Any, validation: Any, options: dict, own_tables: bool | None) -> Given:
    if own_tables is None:
        own_tables = y is not None and all(shape.architecture for shape in shapes) and 3 in (_rank(x), _rank(y))
    if own_tables:
        return OwnTables(x, y, validation)
    return Given.of(x, y, validation, options.get("updates"), options.get("batch_size"))


def _rank(values: Any) -> int:
    is_nested = isinstance(values, list | tuple) and len(values) > 0
    return 1 + _rank(values[0]) if is_nested else getattr(values, "ndim", 0)


def with_records(grid: Grid, record: Any, at: Any, recorded: Sequence[int]) -> Grid:
    """All settings share the moments. One that ends sooner keeps its last values."""
    first = max(kind.place.updates for kind in grid.kinds)
    last = max(kind.place.after(kind.problem).updates for kind in grid.kinds)
    if not (request := Request.of(record, at, first, last, recorded)):
        return grid
    grid, sizes = replace(grid, request=request), []
    for members in grid.members_of_kinds():
        block = grid.block(members[:1])
        request.check(block.problem, block.scoring)
        recorder = block.recorder("", state := block.starting_state())
        sizes += [recorder.bytes_each(state.weights)] if recorder else []
    request.check_memory(len(grid), max(sizes))
    return grid


def _initialisations(shapes: list[Shape], init: Any, scale: Any, has_starts: bool) -> tuple[list[tuple], list]:
    """Each init beside its label, and the scales."""
    inits, scales = axis_values(init, "init"), axis_values(scale, "init_scale")
    is_chosen = inits != [None] or scales != [1]
    if is_chosen and any(shape.origin.factory for shape in shapes):
        raise ValueError("a function builds each member's weights, so init and init_scale do not apply")
    if is_chosen and has_starts:
        if len(inits) * len(scales) > 1:
            raise ValueError("starts= are used as given, so init and init_scale cannot be axes")
        warnings.warn("starts= are used as given, so init and init_scale do not apply", RuntimeWarning, stacklevel=5)
        scales = [1.0]
    usual = "book" if shapes[0].architecture and shapes[0].architecture.step else "scaled"
    inits = axis_values([usual if start is None else start for start in inits], "init")
    for pair in product(inits, scales):
        check_init(*pair)
    return list(zip(inits, labels_of(inits, "init"), strict=True)), scales


def _as_it_compiles(problem: Problem, data: Data) -> Problem:
    """A module that cannot be compiled trains one member at a time."""
    if not (problem.module and problem.population):
        return problem
    first = data._replace(row_weights=None if data.row_weights is None else data.row_weights[:1])
    first = first._replace(held_out=None if data.held_out is None else data.held_out[:1])
    first = first._replace(own_training=data.own_training and data.own_training.of(slice(1)))
    first = first._replace(own_validation=data.own_validation and data.own_validation.of(slice(1)))
    state = problem.starting_state(problem.module.read()[None], first, problem.config.settings(data.validates), 0)
    is_compiled = isinstance(choose_engine(problem, state).engine, CompiledEngine)
    return problem if is_compiled else replace(problem, population=False, own_orders=False)


def _labels(shapes: list[Shape]) -> list[dict[str, str]]:
    """Dense nets that look alike are numbered in the column of activations, and other modules by their names."""
    pairs = [shape.labels if shape.architecture else shape.labels[::-1] for shape in shapes]
    return [
        {"layers": group, "activation": name} if shape.architecture else {"layers": name, "activation": group}
        for shape, (group, _), name in zip(shapes, pairs, told_apart(pairs), strict=True)
    ]


def _check_memory(settings: list[int], replicates: int, like: Tensor) -> None:
    needed, free = (bytes_needed(settings, replicates, like.dtype), psutil.virtual_memory().available)
    if needed > free:
        raise ValueError(
            f"this sweep of {len(settings) * replicates:,} nets needs {needed / 1e9:,.1f} GB of memory, "
            f"and {free / 1e9:,.1f} GB is free; split it by seeds or settings"
        )
