"""Checks a sweep's arguments and lays out its grid, before anything is trained."""

import math
import warnings
from collections import Counter
from collections.abc import Hashable
from itertools import product
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from retroprop.networks.architecture import Architecture, sizes_text
from retroprop.networks.initialisation import check_init, checked_seed
from retroprop.networks.inputs import as_tensor, check_unmasked
from retroprop.networks.inspection import inspect
from retroprop.training.config import Config, engines_by_method, find_optimizer
from retroprop.training.data import checked_data, checked_row_weights
from retroprop.training.problem import Data, Problem, Search
from retroprop.training.sweeps.grid import Grid, Replicates, Setting, bytes_needed

MOST_SETTINGS = 250_000
_RECIPE_AXES = ("method", "optimizer", "lr", "momentum", "weight_decay")
_CPU = torch.device("cpu")
_EACH_ITS_OWN = object()


class Shape(NamedTuple):
    architecture: Architecture
    frozen: Tensor | None = None  # the values of a module's frozen parameters, and NaN for the others


def net_shapes(nets: Any, activation: Any, output: Any, bias: Any) -> list[Shape]:
    """Every combination of the layer sizes and the activations. A module gives its shape and its frozen weights."""
    shapes = []
    for net in listed_nets(nets):
        if not isinstance(net, nn.Module):
            activations = _values(activation or "sigmoid", "activation")
            shapes += [Shape(Architecture.of(net, hidden, output, bias)) for hidden in activations]
        elif activation or output or bias is not True:
            raise ValueError("a module brings its own activations and biases; give layer sizes to choose them")
        else:
            shapes.append(_shape_of(net))
    keys = [(architecture, None if frozen is None else frozen.numpy().tobytes()) for architecture, frozen in shapes]
    _check_distinct(keys, "the list of nets and activations")
    return shapes


def listed_nets(nets: Any) -> list:
    """One net or several, as a list. A net is a module or a list of layer sizes."""
    if isinstance(nets, np.ndarray | Tensor):
        nets = nets.tolist()
    several = isinstance(nets, list | tuple) and any(isinstance(net, nn.Module) or np.ndim(net) for net in nets)
    return list(nets) if several else [nets]


def _shape_of(module: nn.Module) -> Shape:
    network = inspect(module)
    network.require_plain("a sweep", remedy="; rp.train with method='autograd' trains one such net")
    network.require_trainable()
    if all(network.trainable):
        return Shape(network.architecture)
    trains = torch.from_numpy(np.repeat(network.trainable, [math.prod(shape) for shape in network.shapes]))
    return Shape(network.architecture, network.read().cpu().double().masked_fill(trains, math.nan))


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
    if own["starts"] is not None and (init or scales != [1]):
        if len(scales) > 1:
            raise ValueError("starts= are used as given, so init_scale cannot be an axis; scale the starts yourself")
        warnings.warn("starts= are used as given, so init and init_scale do not apply", RuntimeWarning, stacklevel=4)
        scales = [1.0]
    init = init or ("book" if shapes[0].architecture.step else "scaled")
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
    activations = _told_apart([(sizes_text(a.sizes), _activation_names(a)) for a, _ in shapes])
    for (architecture, frozen), activation in zip(shapes, activations, strict=True):
        configs = _configs(architecture, axes, options)
        data = checked_data(architecture, configs[0].loss, *rows, like)
        rows = (*data.training, data.validation)  # so that all the shapes share one copy
        replicates = replicates or _replicates([shape.architecture for shape in shapes], data, shuffle_seeds, **own)
        data = data._replace(row_weights=replicates.row_weights, held_out=replicates.held_out)
        optimizers = list(dict.fromkeys(config.optimizer for config in configs))
        names = dict(zip(optimizers, _told_apart([("", optimizer.name) for optimizer in optimizers]), strict=True))
        problems: dict[tuple, Problem] = {}
        for config, scale in product(configs, scales):
            if (kind := (config.method, config.rule, config.batch_size)) not in problems:
                many = not isinstance(config.rule, Search)
                own_orders = many and (shuffle_seeds is _EACH_ITS_OWN or len(shuffle_seeds) > 1)
                problems[kind] = Problem.of(architecture, config, data, population=many, own_orders=own_orders)
            labels = {"layers": sizes_text(architecture.sizes), "activation": activation, "method": config.method}
            labels |= {"optimizer": names[config.optimizer]}
            numbers = {name: float(getattr(config, name)) for name in ("lr", "momentum", "weight_decay")}
            settings.append(Setting(problems[kind], config, labels | numbers | {"init_scale": float(scale)}, frozen))
    assert replicates
    _check_memory(settings, replicates.size)
    return Grid(settings, _with_seed_arrays(replicates), init, data)


def _values(axis: Any, name: str) -> list:
    if isinstance(axis, np.ndarray | Tensor):
        axis = axis.tolist()
    values = list(axis) if isinstance(axis, list | tuple | range) else [axis]
    if not values:
        raise ValueError(f"{name} is an empty list, which leaves nothing to sweep")
    if name in (*_RECIPE_AXES, "init_scale"):
        _check_distinct(
            [find_optimizer(value) for value in values] if name == "optimizer" else list(map(_key, values)), name
        )
    return values


def _key(value: Any) -> Any:
    return value if isinstance(value, Hashable) else repr(value)


def _check_distinct(values: list, name: str) -> None:
    if len(set(values)) < len(values):
        place = next(k for k, value in enumerate(values) if value in values[:k])
        raise ValueError(f"entry {place} of {name} repeats an earlier one, and the same nets must not count twice")


def _told_apart(labels: list[tuple[str, str]]) -> list[str]:
    """The names of (group, name) pairs. Different things of one name in one group are numbered."""
    totals, seen, names = Counter(labels), Counter[tuple[str, str]](), []
    for label in labels:
        seen[label] += 1
        names.append(label[1] if totals[label] == 1 else f"{label[1]} #{seen[label]}")
    return names


def _configs(architecture: Architecture, axes: dict[str, list], options: dict[str, Any]) -> list[Config]:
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


def _activation_names(architecture: Architecture) -> str:
    names = [layer.activation.name for layer in architecture.layers[:-1] or architecture.layers]
    return names[0] if len(set(names)) == 1 else ", ".join(names)


def _replicates(
    shapes: list[Architecture],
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


def _starts(starts: Any, shapes: list[Architecture]) -> Tensor | None:
    if starts is None:
        return None
    if isinstance(starts, nn.Module):
        starts = [starts]
    if isinstance(starts, list | tuple) and starts and isinstance(starts[0], nn.Module):
        networks = [inspect(net) for net in starts]
        for network in networks:
            network.require_plain("starts=", remedy="; give the weights themselves")
        starts = [network.read().cpu().numpy() for network in networks]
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


def _check_memory(settings: list[Setting], replicates: int) -> None:
    needed, free = bytes_needed(settings, replicates), psutil.virtual_memory().available
    if needed > free:
        raise ValueError(
            f"this sweep of {len(settings) * replicates:,} nets needs {needed / 1e9:,.1f} GB of memory, "
            f"and {free / 1e9:,.1f} GB is free; split it by seeds or settings"
        )
