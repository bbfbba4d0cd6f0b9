"""Checks a sweep's arguments and lays out its grid, before anything is trained."""

import math
import warnings
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from retroprop.api.sweep_shapes import Shape, check_distinct, problem_of, values_of
from retroprop.networks.architecture import Architecture
from retroprop.networks.initialisation import check_init, checked_seed
from retroprop.networks.inputs import as_tensor, check_unmasked
from retroprop.networks.inspection import inspect
from retroprop.training.config import Config, engines_by_method, find_optimizer
from retroprop.training.data import checked_data, checked_row_weights
from retroprop.training.engines.choice import choose_engine
from retroprop.training.engines.compiled.engine import CompiledEngine
from retroprop.training.problem import Data, Problem
from retroprop.training.sweeps.grid import Grid, Replicates, Setting, bytes_needed

MOST_SETTINGS = 250_000
_RECIPE_AXES = ("method", "optimizer", "lr", "momentum", "weight_decay")
_CPU = torch.device("cpu")
_EACH_ITS_OWN = object()


def make_grid(
    shapes: list[Shape],
    rows: tuple[Any, Any, Any],
    like: Tensor,
    own: dict[str, Any],
    init: str | None,
    init_scale: Any,
    options: dict[str, Any],
) -> Grid:
    """`rows` is (x, y, validation), and `own` holds the seeds, starts, row weights and validation masks."""
    scales, options = _values(init_scale, "init_scale"), dict(options)
    if any(shape.origin.factory for shape in shapes) and (init or scales != [1]):
        raise ValueError("a function builds each member's weights, so init and init_scale do not apply")
    if own["starts"] is not None and (init or scales != [1]):
        if len(scales) > 1:
            raise ValueError("starts= are used as given, so init_scale cannot be an axis; scale the starts yourself")
        warnings.warn("starts= are used as given, so init and init_scale do not apply", RuntimeWarning, stacklevel=4)
        scales = [1.0]
    init = init or ("book" if shapes[0].architecture and shapes[0].architecture.step else "scaled")
    shuffle_seeds = options.pop("shuffle_seed", _EACH_ITS_OWN)
    if shuffle_seeds is not _EACH_ITS_OWN and np.ndim(shuffle_seeds) == 0:
        options["shuffle_seed"] = checked_seed(shuffle_seeds, "shuffle_seed")
        shuffle_seeds = [options["shuffle_seed"]]
    axes = {name: _values(options.pop(name), name) for name in _RECIPE_AXES if name in options}
    for scale in scales:
        check_init(init, scale)
    count = len(shapes) * len(scales) * math.prod(map(len, axes.values()))
    if count > MOST_SETTINGS:
        raise ValueError(f"these axes make {count:,} settings, and the limit is {MOST_SETTINGS:,}; seeds have none")
    settings: list[Setting] = []
    replicates = None
    for shape, shape_labels in zip(shapes, _labels(shapes), strict=True):
        configs = _configs(shape.architecture, axes, options)
        data = checked_data(shape.checker(configs[0].loss, like), *rows)
        rows = (*data.training, data.validation) if shape.architecture else rows  # so that shapes share one copy
        replicates = replicates or _replicates(shapes, data, shuffle_seeds, **own)
        data = data._replace(row_weights=replicates.row_weights, held_out=replicates.held_out)
        _check_memory([shape], replicates.size, like)
        shape = shape.with_starts(_seed_array(replicates.seeds, "seeds")) if shape.origin.factory else shape
        optimizers = list(dict.fromkeys(config.optimizer for config in configs))
        names = dict(zip(optimizers, _told_apart([("", optimizer.name) for optimizer in optimizers]), strict=True))
        problems: dict[tuple, Problem] = {}
        for config, scale in product(configs, scales):
            if (kind := (config.method, config.rule, config.batch_size)) not in problems:
                problem = problem_of(shape, config, data, like)
                own_orders = problem.population and (shuffle_seeds is _EACH_ITS_OWN or len(shuffle_seeds) > 1)
                problems[kind] = _as_it_compiles(replace(problem, own_orders=own_orders), data)
            labels = shape_labels | {"method": config.method, "optimizer": names[config.optimizer]}
            numbers = {name: float(getattr(config, name)) for name in ("lr", "momentum", "weight_decay")}
            settings.append(
                Setting(problems[kind], config, labels | numbers | {"init_scale": float(scale)}, shape.origin)
            )
    assert replicates
    _check_memory([setting.problem for setting in settings], replicates.size, like)
    return Grid(settings, _with_seed_arrays(replicates), init, data)


def _as_it_compiles(problem: Problem, data: Data) -> Problem:
    """A module that cannot be compiled trains one member at a time."""
    if not (problem.module and problem.population):
        return problem
    first = data._replace(row_weights=None if data.row_weights is None else data.row_weights[:1])
    first = first._replace(held_out=None if data.held_out is None else data.held_out[:1])
    state = problem.starting_state(problem.module.read()[None], first, problem.config.settings(data.validates), 0)
    is_compiled = isinstance(choose_engine(problem, state).engine, CompiledEngine)
    return problem if is_compiled else replace(problem, population=False, own_orders=False)


def _values(axis: Any, name: str) -> list:
    values = values_of(axis, name)
    check_distinct([find_optimizer(value) if name == "optimizer" else _key(value) for value in values], name)
    return values


def _key(value: Any) -> Any:
    return value if isinstance(value, Hashable) else repr(value)


def _labels(shapes: list[Shape]) -> list[dict[str, str]]:
    """Dense nets that look alike are numbered in the column of activations, and other modules by their names."""
    pairs = [shape.labels if shape.architecture else shape.labels[::-1] for shape in shapes]
    return [
        {"layers": group, "activation": name} if shape.architecture else {"layers": name, "activation": group}
        for shape, (group, _), name in zip(shapes, pairs, _told_apart(pairs), strict=True)
    ]


def _told_apart(labels: list[tuple[str, str]]) -> list[str]:
    """The names of (group, name) pairs. Different things of one name in one group are numbered."""
    totals, seen, names = Counter(labels), Counter[tuple[str, str]](), []
    for label in labels:
        seen[label] += 1
        names.append(label[1] if totals[label] == 1 else f"{label[1]} #{seen[label]}")
    return names


def _configs(architecture: Architecture | None, axes: dict[str, list], options: dict[str, Any]) -> list[Config]:
    optimizers = [find_optimizer(choice) for choice in axes.get("optimizer", ["sgd"])]
    configs = []
    for values in product(*axes.values()):
        chosen = options | dict(zip(axes, values, strict=True))
        optimizer = find_optimizer(chosen.get("optimizer", "sgd"))
        for name in ("momentum", "weight_decay", "schedule"):  # for the others in the list, not for this one
            if name not in optimizer.reads and any(name in other.reads for other in optimizers):
                chosen.pop(name, None)
        if len(axes.get("method", ())) > 1:
            chosen["engine"] = engines_by_method(options.get("engine")).get(chosen["method"])
        configs.append(Config.of(architecture, chosen))
    return list(dict.fromkeys(configs))


def _replicates(
    shapes: list[Shape],
    data: Data,
    shuffle_seeds: Any,
    seeds: Any,
    starts: Any,
    row_weights: Any,
    validation_masks: Any,
) -> Replicates:
    rows = len(data.training.x)
    row_weights = checked_row_weights(row_weights, rows, per_member=True)
    parts = {"starts": _starts(starts, shapes), "row_weights": row_weights}
    parts["validation_masks"] = _masks(validation_masks, data)
    lengths = {name: len(part) for name, part in parts.items() if part is not None}
    lengths |= {} if shuffle_seeds is _EACH_ITS_OWN else {"shuffle_seed": len(shuffle_seeds)}
    if seeds is None:
        seeds = range(max(lengths.values(), default=1))
    elif isinstance(seeds, Integral):
        raise ValueError(f"seeds is a list or a range, such as range({seeds}) or [{seeds}]")
    elif not hasattr(seeds, "__len__"):
        seeds = list(seeds)
    lengths["seeds"] = len(seeds)
    count = max(lengths.values())
    if not all(length in (1, count) and length for length in lengths.values()):
        raise ValueError(f"a replicate takes one entry from each of these, so they need one length above 0: {lengths}")
    held_out = parts["validation_masks"]
    if held_out is not None:
        weights = torch.ones(1, rows) if row_weights is None else row_weights
        if not ((weights * held_out).any(1) & (weights * ~held_out).any(1)).all():
            raise ValueError("each validation mask must leave some weight on both sides, to train and to validate")
    return Replicates(count, seeds, shuffle_seeds, *parts.values())


def _starts(starts: Any, shapes: list[Shape]) -> Tensor | None:
    if starts is None:
        return None
    if isinstance(starts, nn.Module):
        starts = [starts]
    if isinstance(starts, list | tuple) and starts and isinstance(starts[0], nn.Module):
        networks = [inspect(net) for net in starts]
        for network in networks if not shapes[0].network else ():
            network.require_plain("starts=", remedy="; give the weights themselves")
        starts = [network.read().cpu().numpy() for network in networks]
    keeps_dtype = str(getattr(starts, "dtype", "")).endswith("float32")  # a million starts need no wider copy
    starts = torch.atleast_2d(
        as_tensor(starts, torch.float32 if keeps_dtype else torch.float64, _CPU, "starts").detach()
    )
    for shape in shapes:
        if starts.shape[1:] != (shape.weight_count,):
            wanted = f"a {shape.labels[0]} net needs (replicates, {shape.weight_count})"
            raise ValueError(f"starts has shape {tuple(starts.shape)}, but {wanted}")
    if not starts.isfinite().all():
        raise ValueError("starts holds NaN or infinity")
    return starts


def _masks(masks: Any, data: Data) -> Tensor | None:
    if masks is None:
        return None
    if data.validation:
        raise ValueError("give validation= or validation_masks=, not both")
    masks, rows = (torch.atleast_2d(as_tensor(masks, torch.float32, _CPU, "validation_masks")), len(data.training.x))
    if masks.shape[1:] != (rows,) or not ((masks == 0) | (masks == 1)).all():
        raise ValueError(
            f"validation_masks must be True or False, in shape (replicates, {rows}), not {tuple(masks.shape)}"
        )
    return masks == 1


def _with_seed_arrays(replicates: Replicates) -> Replicates:
    """By default a replicate's order of rows follows from its seed, and from its number too if seeds repeat."""
    seeds = _seed_array(replicates.seeds, "seeds")
    is_range = isinstance(replicates.seeds, range)
    repeats = len(seeds) < replicates.size or not (is_range or len(np.unique(seeds)) == len(seeds))
    if replicates.shuffle_seeds is not _EACH_ITS_OWN:
        shuffle_seeds = _seed_array(replicates.shuffle_seeds, "shuffle_seed")
        repeats = repeats and np.unique(np.broadcast_arrays(seeds, shuffle_seeds), axis=1).shape[1] < replicates.size
    else:
        shuffle_seeds = seeds ^ np.arange(replicates.size) << 32 if repeats else seeds
    if repeats and all(part is None or len(part) == 1 for part in replicates[3:]):
        raise ValueError("seeds repeats a seed, and the same net must not count twice; shuffle_seed takes a list too")
    return replicates._replace(seeds=seeds, shuffle_seeds=shuffle_seeds)


def _seed_array(seeds: Any, name: str) -> np.ndarray:
    check_unmasked(seeds, name)
    array = np.arange(seeds.start, seeds.stop, seeds.step) if isinstance(seeds, range) else np.asarray(seeds)
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**63:
        raise ValueError(f"{name} must be whole numbers from 0 to 2**63 - 1")
    return array.astype(np.int64, copy=False)


def _check_memory(settings: list[Any], replicates: int, like: Tensor) -> None:
    needed, free = (
        bytes_needed([setting.weight_count for setting in settings], replicates, like.dtype),
        psutil.virtual_memory().available,
    )
    if needed > free:
        raise ValueError(
            f"this sweep of {len(settings) * replicates:,} nets needs {needed / 1e9:,.1f} GB of memory, "
            f"and {free / 1e9:,.1f} GB is free; split it by seeds or settings"
        )
