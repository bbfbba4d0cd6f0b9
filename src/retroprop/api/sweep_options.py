"""Checks a sweep's arguments and lays out its grid, before anything is trained."""

import math
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from retroprop.networks.architecture import Architecture, sizes_text
from retroprop.networks.initialisation import check_init, checked_seed
from retroprop.networks.inputs import as_tensor
from retroprop.networks.inspection import inspect
from retroprop.training.data import checked_data, checked_row_weights
from retroprop.training.job import Data, Job
from retroprop.training.recipe import Recipe, engines_by_method, find_optimizer
from retroprop.training.setup import make_job
from retroprop.training.sweeps.grid import Grid, Replicates, Setting, bytes_needed

MOST_SETTINGS = 250_000
_RECIPE_AXES = ("method", "optimizer", "lr", "momentum", "weight_decay")
_CPU = torch.device("cpu")


def architectures(nets: Any, activation: Any, output: Any, bias: Any) -> list[Architecture]:
    """Every combination of the layer sizes and the activations. A module stands for its own shape."""
    listed = [nets] if isinstance(nets, nn.Module) else _values(nets, "the layer sizes")
    if all(isinstance(size, Integral) for size in listed):
        listed = [listed]
    found = []
    for net in listed:
        if not isinstance(net, nn.Module):
            found += [Architecture.of(net, f, output, bias) for f in _values(activation or "sigmoid", "activation")]
            continue
        if activation or output:
            raise ValueError("a module brings its own activations; give layer sizes to sweep over activations")
        (network := inspect(net)).require_plain("a sweep")
        network.require_trainable()
        found.append(network.architecture)
    return found


def make_grid(
    shapes: list[Architecture],
    rows: tuple[Any, Any, Any],
    like: Tensor,
    own: dict[str, Any],
    init: str | None,
    init_scale: Any,
    options: dict[str, Any],
) -> Grid:
    """`rows` is (x, y, validation), and `own` holds the seeds, starts, row weights and validation masks."""
    init = init or ("book" if shapes[0].step else "scaled")
    options = options | {"shuffle_seed": checked_seed(options.get("shuffle_seed", 0), "shuffle_seed")}
    axes = {name: _values(options.pop(name), name) for name in _RECIPE_AXES if name in options}
    scales = _values(init_scale, "init_scale")
    for scale in scales:
        check_init(init, scale)
    count = len(shapes) * len(scales) * math.prod(map(len, axes.values()))
    if count > MOST_SETTINGS:
        raise ValueError(f"these axes make {count:,} settings, and the limit is {MOST_SETTINGS:,}; seeds have none")
    settings: list[Setting] = []
    replicates = None
    for architecture in shapes:
        recipes = _recipes(architecture, axes, options)
        data = checked_data(architecture, recipes[0].loss, *rows, like)
        rows = (*data.training, data.validation)  # so that all the shapes share one copy
        replicates = replicates or _replicates(shapes, data, **own)
        data = data._replace(row_weights=replicates.row_weights, held_out=replicates.held_out)
        jobs: dict[tuple, Job] = {}
        for recipe, scale in product(recipes, scales):
            if (kind := (recipe.method, recipe.rule, recipe.batch_size)) not in jobs:
                jobs[kind] = make_job(architecture, recipe, data, population=True)
            settings.append(Setting(jobs[kind], recipe, _labels(architecture, recipe, scale)))
    assert replicates
    _check_memory(settings, replicates.size)
    return Grid(settings, replicates._replace(seeds=_seed_array(replicates.seeds)), init, data)


def _values(axis: Any, name: str) -> list:
    if isinstance(axis, np.ndarray | Tensor):
        axis = axis.tolist()
    values = list(axis) if isinstance(axis, list | tuple | range) else [axis]
    if not values:
        raise ValueError(f"{name} is an empty list, which leaves nothing to sweep")
    return values


def _recipes(architecture: Architecture, axes: dict[str, list], options: dict[str, Any]) -> list[Recipe]:
    optimizers = [find_optimizer(choice) for choice in axes.get("optimizer", ["sgd"])]
    recipes = []
    for values in product(*axes.values()):
        chosen = options | dict(zip(axes, values, strict=True))
        optimizer = find_optimizer(chosen.get("optimizer", "sgd"))
        for name in ("momentum", "weight_decay", "schedule"):  # for the others in the list, not for this one
            if name not in optimizer.reads and any(name in other.reads for other in optimizers):
                chosen.pop(name, None)
        if len(axes.get("method", ())) > 1:
            chosen["engine"] = engines_by_method(options.get("engine")).get(chosen["method"])
        recipes.append(Recipe.of(architecture, chosen))
    return list(dict.fromkeys(recipes))


def _labels(architecture: Architecture, recipe: Recipe, scale: float) -> dict[str, Any]:
    hidden = architecture.layers[:-1] or architecture.layers
    names = [layer.activation.name for layer in hidden]
    return {
        "layers": sizes_text(architecture.sizes),
        "activation": names[0] if len(set(names)) == 1 else ", ".join(names),
        "method": recipe.method,
        "optimizer": recipe.optimizer.name,
        **{name: float(getattr(recipe, name)) for name in ("lr", "momentum", "weight_decay")},
        "init_scale": float(scale),
    }


def _replicates(
    shapes: list[Architecture], data: Data, seeds: Any, starts: Any, row_weights: Any, validation_masks: Any
) -> Replicates:
    rows = len(data.training.x)
    row_weights = checked_row_weights(row_weights, rows, per_member=True)
    parts = {"starts": _starts(starts, shapes), "row_weights": row_weights}
    parts["validation_masks"] = _masks(validation_masks, data)
    lengths = {name: len(part) for name, part in parts.items() if part is not None}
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
    return Replicates(count, seeds, *parts.values())


def _starts(starts: Any, shapes: list[Architecture]) -> Tensor | None:
    if starts is None:
        return None
    if isinstance(starts, nn.Module):
        starts = [starts]
    if isinstance(starts, list | tuple) and starts and isinstance(starts[0], nn.Module):
        starts = [inspect(net).read().cpu().numpy() for net in starts]
    keeps_dtype = str(getattr(starts, "dtype", "")).endswith("float32")  # a million starts need no wider copy
    starts = torch.atleast_2d(
        as_tensor(starts, torch.float32 if keeps_dtype else torch.float64, _CPU, "starts").detach()
    )
    for architecture in shapes:
        if starts.shape[1:] != (architecture.weight_count,):
            wanted = f"a {sizes_text(architecture.sizes)} net needs (replicates, {architecture.weight_count})"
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


def _seed_array(seeds: Any) -> np.ndarray:
    array = np.arange(seeds.start, seeds.stop, seeds.step) if isinstance(seeds, range) else np.asarray(seeds)
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**63:
        raise ValueError("seeds must be whole numbers from 0 to 2**63 - 1")
    return array.astype(np.int64, copy=False)


def _check_memory(settings: list[Setting], replicates: int) -> None:
    needed, free = bytes_needed(settings, replicates), psutil.virtual_memory().available
    if needed > free:
        raise ValueError(
            f"this sweep of {len(settings) * replicates:,} nets needs {needed / 1e9:,.1f} GB of memory, "
            f"and {free / 1e9:,.1f} GB is free; split it by seeds or settings"
        )
