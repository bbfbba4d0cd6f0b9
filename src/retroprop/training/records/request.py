"""What to record, and when: `record=` and `at=`, checked."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import psutil

from retroprop.formulas.catalogue import name_of, takes
from retroprop.training.measures import Scoring
from retroprop.training.problem import Problem

MEASURED = tuple(prefix + name for prefix in ("", "validation_") for name in ("loss", "score", "accuracy", "r2"))
OF_DERIVATIVES = ("gradient_norm", "gradient_norms", "angle", "sharpness")
_BUILT_IN = (*MEASURED, "weights", *OF_DERIVATIVES)
_USUAL_MOMENTS = 100
_MOST_MOMENTS = 10**7


class Request(NamedTuple):
    names: tuple[str, ...]
    functions: dict[str, Callable]
    moments: np.ndarray
    follows_the_end: bool  # whether a run that stops early records its end

    @classmethod
    def of(cls, record: Any, at: Any, first: int, last: int, recorded: Iterable[int] = ()) -> "Request | None":
        """For a run from update `first` to `last`, that has already recorded some moments."""
        if record is None or (isinstance(record, list | tuple | dict) and not record):
            if at is not None:
                raise ValueError("at= says when to record; say what with record=, such as record=['loss']")
            return None
        names, functions = [], dict[str, Callable]()
        for entry in record if isinstance(record, list | tuple | set) else [record]:
            if isinstance(entry, str):
                names.append(entry)
                continue
            for name, function in entry.items() if isinstance(entry, Mapping) else [(name_of(entry, "custom"), entry)]:
                if not (isinstance(name, str) and takes(function, 1)):
                    raise ValueError(f"record takes names, and functions of the net, not {function!r}")
                if name in functions or name in _BUILT_IN:
                    raise ValueError(f"two records are named {name!r}; name your own, as in {{'mine': function}}")
                functions[name] = function
        moments = _usual_moments(first, last) if at is None else _checked_moments(at, last)
        moments = np.setdiff1d(moments, np.array(list(recorded), np.int64))
        if len(moments) and moments[0] < first:
            raise ValueError(f"at= counts from the run's very start, and update {moments[0]:,} is already past")
        return cls(tuple(dict.fromkeys(names)), functions, moments, at is None)

    def check(self, problem: Problem, scoring: Scoring | None) -> None:
        parameters = problem.parameter_names
        for name in self.names:
            if name not in (*_BUILT_IN, *parameters):
                near = get_close_matches(name, (*_BUILT_IN, *parameters), 1)
                hint = f"did you mean {near[0]!r}?" if near else f"use {', '.join(_BUILT_IN)}, or a function of the net"
                raise ValueError(f"unknown record {name!r}: {hint}")
            if name.startswith("validation_") and not problem.validation:
                raise ValueError(f"the record {name!r} needs validation=(x, y)")
            if name in MEASURED and not name.endswith("loss") and not scoring:
                raise ValueError(f"{problem.config.loss!r} does not say what its targets mean, so it has no {name}")
            if name in MEASURED and name.endswith("accuracy") and scoring and not scoring.coding:
                raise ValueError(f"the record {name!r} needs targets that stand for classes; these have 'r2'")
            if name == "angle" and problem.module:
                problem.module.require_plain("the record 'angle'", remedy="; it takes a plain stack of dense layers")
            if name == "sharpness" and problem.step:
                raise ValueError("a perceptron's step has no curvature, so it has no sharpness")
        if shared := self.functions.keys() & set(parameters):
            raise ValueError(f"the record {shared.pop()!r} has the name of a parameter; give it another")

    def check_memory(self, members: int, bytes_each: int) -> None:
        """`bytes_each` is for one member at one moment. Gathering the parts of a history takes as much again."""
        needed, free = 2 * members * len(self.moments) * bytes_each, psutil.virtual_memory().available
        if needed > free:
            raise ValueError(
                f"recording {members:,} net{'s' * (members > 1)} at {len(self.moments):,} moments needs "
                f"{needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free; record less, or at fewer moments"
            )


def _usual_moments(first: int, last: int) -> np.ndarray:
    """The start, and then steps that are even in the logarithm, or of one update where those would be shorter."""
    moments = [0]
    for left in range(min(_USUAL_MOMENTS, last - first), 0, -1):
        least = moments[-1] + 1
        moments.append(max(least, round(moments[-1] * ((last - first) / max(moments[-1], 1)) ** (1 / left))))
    return first + np.array([*moments[:-1], last - first])


def _checked_moments(at: Any, last: int) -> np.ndarray:
    if isinstance(at, Integral):
        raise ValueError(f"at is a list of update numbers, such as [{at}] or range(0, {last + 1}, {at})")
    if hasattr(at, "__len__") and len(at) > _MOST_MOMENTS:
        raise ValueError(f"at= has {len(at):,} moments, and the limit is {_MOST_MOMENTS:,}")
    moments = np.asarray(at.tolist() if hasattr(at, "tolist") else list(at))
    if moments.ndim != 1 or not len(moments) or moments.dtype.kind not in "iuf" or (moments % 1 != 0).any():
        raise ValueError("at is a list of whole numbers, which count updates")
    if moments.min() < 0 or moments.max() > last:
        stray = moments.min() if moments.min() < 0 else moments.max()
        raise ValueError(f"at= holds {int(stray):,}, but this run's updates go from 0 to {last:,}")
    return moments.astype(np.int64)
