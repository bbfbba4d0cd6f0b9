"""Takes copies of the weights at the chosen moments, and measures many of them at once, as one population."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from retroprop.networks.architecture import unflatten
from retroprop.training.measures import Scoring, measure
from retroprop.training.problem import Problem
from retroprop.training.records import derivatives
from retroprop.training.records.own_functions import evaluate_on_nets
from retroprop.training.records.request import MEASURED, OF_DERIVATIVES, Request
from retroprop.training.state import State

_NUMBERS_AT_ONCE = 2**18


def by_name(values: dict[str, np.ndarray], problem: Problem) -> dict[str, Tensor]:
    """A recorder's values, with a view of the flat weights for each parameter."""
    found = {name: torch.from_numpy(own) for name, own in values.items()}
    if (flat := found.pop("weights", None)) is not None:
        found |= dict(zip(problem.parameter_names, unflatten(flat, problem.shapes), strict=True))
    return found


class Recorder:
    """It never touches the state that trains. `net` gives a module of the members' shape, which is left as it was."""

    def __init__(
        self,
        request: Request,
        problem: Problem,
        engine: str,
        state: State,
        scoring: Scoring | None,
        net: Callable[[], nn.Module],
    ) -> None:
        self.request, self.problem, self.engine, self.scoring, self._build = request, problem, engine, scoring, net
        weightless = state.weights[:, :0]
        self._state = replace(state, weights=weightless, optimizer_state=weightless, kept=weightless)
        self.updates: list[int] = []
        self._waiting: list[Tensor] = []
        self._values: dict[str, np.ndarray] = {}
        self._most_waiting = max(1, _NUMBERS_AT_ONCE // len(state) // (problem.weight_count + state.numbers_for_rows))
        if problem.stream and problem.stream.drifts:
            self._most_waiting = 1

    @cached_property
    def _net(self) -> nn.Module:
        return self._build()

    def take(self, update: int, weights: Tensor) -> None:
        """The weights are [members, weights], and the recorder's own."""
        self.updates.append(update)
        if "weights" in self.request.names:  # all in one piece, which is far quicker to copy
            self._keep("weights", weights.cpu().numpy(), 1)
        if self.request.names != ("weights",) or self.request.functions:
            self._waiting.append(weights)
        if len(self._waiting) >= self._most_waiting:
            self._flush()

    def values(self) -> dict[str, np.ndarray]:
        """[members, the moments so far, …] for each record, with "weights" still flat."""
        self._flush()
        return {name: values[:, : len(self.updates)] for name, values in self._values.items()}

    def filled_with(self, weights: Tensor) -> dict[str, np.ndarray]:
        """All moments, where those that no member reached hold these weights' values."""
        if (reached := len(self.updates)) < len(self.request.moments):
            self.take(int(self.request.moments[reached]), weights)
        self._flush()
        for values in self._values.values():
            values[:, reached + 1 :] = values[:, reached : reached + 1]
        return {name: values[:, : len(self.request.moments)] for name, values in self._values.items()}

    def bytes_each(self, weights: Tensor) -> int:
        """For one member at one moment. A user's functions are tried on these weights of one net."""
        request, problem = self.request, self.problem
        shapes = dict(zip(problem.parameter_names, problem.shapes, strict=True))
        size = (
            sum(math.prod(shapes[name]) for name in shapes if {name, "weights"} & set(request.names)) * weights.itemsize
        )
        size += sum(values.nbytes for values in self._of_own_functions(weights).values())
        return size + 8 * sum(len(shapes) if name in ("gradient_norms", "angle") else 1 for name in request.names)

    def _flush(self) -> None:
        if not (count := len(self._waiting)):
            return
        weights, self._waiting = torch.cat(self._waiting) if count > 1 else self._waiting[0], []
        for name, found in self._measure(weights, count).items():
            self._keep(name, found, count)

    def _keep(self, name: str, found: np.ndarray, moments: int) -> None:
        """The latest moments' values, one after another."""
        members, last = len(self._state), len(self.updates)
        if name not in self._values:
            room = len(self.request.moments) + self.request.follows_the_end * (members == 1)
            self._values[name] = np.empty((members, room, *found.shape[1:]), found.dtype)
        if found.shape[1:] != self._values[name].shape[2:]:
            raise ValueError(f"the record {name!r} must have one shape at every moment")
        self._values[name][:, last - moments : last] = found.reshape(moments, members, *found.shape[1:]).swapaxes(0, 1)

    def _measure(self, weights: Tensor, moments: int) -> dict[str, np.ndarray]:
        request, found = self.request, dict[str, np.ndarray]()
        if on_rows := [name for name in request.names if name in (*MEASURED, *OF_DERIVATIVES)]:
            problem = self.problem.at_update(self.updates[-1])
            state = self._state if moments == 1 else self._state.take(np.tile(np.arange(len(self._state)), moments))
            found |= self._losses_and_scores(problem, state, weights, [name for name in on_rows if name in MEASURED])
            found |= derivatives.measure(
                problem, self.engine, state, weights, [name for name in on_rows if name not in MEASURED]
            )
            found = {name: found[name] for name in on_rows}
        if wanted := [name for name in request.names if name in self.problem.parameter_names]:
            parts = dict(zip(self.problem.parameter_names, unflatten(weights.cpu(), self.problem.shapes), strict=True))
            found |= {name: parts[name].numpy() for name in wanted}
        return found | self._of_own_functions(weights)

    def _losses_and_scores(self, problem: Problem, state: State, weights: Tensor, names: list[str]) -> dict:
        scorings = {name: Scoring() if name.endswith("r2") else self.scoring for name in names if "loss" not in name}
        found = {}
        for scoring in dict.fromkeys(scorings.values()) or [None] * bool(names):
            tables = {"validation" if name.startswith("validation_") else "training" for name in names}
            measured = measure(problem, self.engine, state, weights, scoring, tables)
            for name in names:
                if scorings.get(name, scoring) == scoring:
                    found[name] = measured[name.replace("score", scoring.name) if scoring else name]
        lost = ~np.isfinite(weights.detach().cpu().numpy()).all(1) if scorings else False
        return {name: np.where(lost, np.nan, values) if name in scorings else values for name, values in found.items()}

    def _of_own_functions(self, weights: Tensor) -> dict[str, np.ndarray]:
        functions = self.request.functions
        return evaluate_on_nets(functions, self._net, weights, self.problem.population) if functions else {}
