"""A sweep's axes: from lists of options to one config a setting, and to its labels in the table."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import fields
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from retroprop.formulas.catalogue import name_of
from retroprop.formulas.schedules import Schedule
from retroprop.networks.architecture import Architecture
from retroprop.training.config import Config, engines_by_method, find_optimizer

# The members of a sweep share a length, and a list of engines or shuffle seeds has another meaning.
_NOT_AXES = ("epochs", "updates", "engine", "shuffle_seed")
_ALWAYS_SHOWN = ("method", "optimizer", "lr", "momentum", "weight_decay")
_NUMBERS_OF_A_MEMBER = ("lr", "momentum", "weight_decay")  # one kernel serves all their values
_OPTIONS = [field.name for field in fields(Config)]
LOSS_COLUMN = "loss_function"  # "loss" holds the measured loss


def take_axes(options: dict[str, Any]) -> dict[str, list]:
    """Takes the options that are lists out of `options`. The last axis varies fastest."""
    names = dict.fromkeys([*_ALWAYS_SHOWN, *_OPTIONS])
    listed = [name for name in names if name not in _NOT_AXES and is_axis(options.get(name))]
    return {name: axis_values(options.pop(name), name) for name in listed}


def is_axis(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray | Tensor)


def values_of(axis: Any, name: str) -> list:
    if isinstance(axis, np.ndarray | Tensor):
        axis = axis.tolist()
    if not (values := list(axis) if is_axis(axis) else [axis]):
        raise ValueError(f"{name} is an empty list, which leaves nothing to sweep")
    return values


def axis_values(axis: Any, name: str) -> list:
    values = values_of(axis, name)
    check_distinct([find_optimizer(value) if name == "optimizer" else _key(value) for value in values], name)
    return values


def check_distinct(values: list, name: str) -> None:
    if len(set(values)) < len(values):
        place = next(k for k, value in enumerate(values) if value in values[:k])
        raise ValueError(f"entry {place} of {name} repeats an earlier one, and the same nets must not count twice")


def configs_over(architecture: Architecture | None, axes: dict[str, list], options: dict[str, Any]) -> list[Config]:
    """One for each combination of the axes' values, unless it comes to the same as an earlier one."""
    optimizers = [find_optimizer(choice) for choice in axes.get("optimizer", ())]
    configs: dict[tuple, Config] = {}
    for values in product(*axes.values()):
        chosen = options | dict(zip(axes, values, strict=True))
        for name in ("momentum", "weight_decay", "schedule"):  # for the others in the list, not for this one
            if (
                any(name in other.reads for other in optimizers)
                and name not in find_optimizer(chosen["optimizer"]).reads
            ):
                chosen.pop(name, None)
        if len(axes.get("method", ())) > 1:
            chosen["engine"] = engines_by_method(options.get("engine")).get(chosen["method"])
        config = Config.of(architecture, chosen)
        configs.setdefault(tuple(_key(getattr(config, name)) for name in _OPTIONS), config)
    return list(configs.values())


def kind_of(config: Config) -> tuple:
    """Configs of one kind train side by side, in one kernel."""
    options = ((name, getattr(config, name)) for name in _OPTIONS)
    fixed = (None if name in _NUMBERS_OF_A_MEMBER and isinstance(value, Real) else value for name, value in options)
    return config.rule, *map(_key, fixed)


def config_labels(configs: list[Config], axes: dict[str, list]) -> list[dict[str, Any]]:
    """Each config's entries in the table."""
    columns = {
        LOSS_COLUMN if name == "loss" else name: labels_of([getattr(config, name) for config in configs], name)
        for name in dict.fromkeys([*_ALWAYS_SHOWN, *axes])
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def labels_of(values: Sequence[Any], name: str) -> list:
    """A number stands for itself, and anything else has a name."""
    distinct = {_key(value): _label(value, name) for value in values}
    labels = dict(zip(distinct, told_apart([("", label) for label in distinct.values()]), strict=True))
    return [labels[_key(value)] for value in values]


def told_apart(labels: list[tuple[str, Any]]) -> list:
    """The names of (group, name) pairs. Different things of one name in one group are numbered."""
    totals, seen, names = Counter(labels), Counter[tuple[str, Any]](), []
    for label in labels:
        seen[label] += 1
        names.append(label[1] if totals[label] == 1 else f"{label[1]} #{seen[label]}")
    return names


def _label(value: Any, name: str) -> Any:
    if value is None:
        return "full" if name == "batch_size" else "none"
    if isinstance(value, Real):
        return float(value) if name in _NUMBERS_OF_A_MEMBER else value
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {number}" for key, number in value.items())
    if isinstance(value, Schedule):
        return value.shape
    return getattr(value, "name", None) or (name_of(value, "custom") if callable(value) else str(value))


def _key(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((name, _key(entry)) for name, entry in value.items())
    return value if isinstance(value, Hashable) else repr(value)
