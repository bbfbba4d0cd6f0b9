"""What can be checked: one of our nets, or any module with a hand-written gradient. Both are float64 copies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from retroprop.backprop import autograd, modules, ways
from retroprop.backprop.checker.diagnosis import Case, diagnose, where_to_look
from retroprop.backprop.checker.formulas import Finding, check_formulas
from retroprop.backprop.checker.layers import check_layers
from retroprop.backprop.checker.report import Diagnosis
from retroprop.backprop.checker.slips import MISSING_RETURN, DenseProblem
from retroprop.formulas.losses import Loss, Objective
from retroprop.networks.architecture import unflatten
from retroprop.networks.inputs import as_tensor
from retroprop.networks.inspection import inspect
from retroprop.networks.notation import layer_title, parameter_symbols
from retroprop.networks.preserving import copy_of, float64_copy


class WrongGradient(Exception):
    """A hand-written gradient that does not even fit the parameters."""

    def __init__(self, parameter: str, reason: str, *diagnoses: Diagnosis) -> None:
        super().__init__(reason)
        self.parameter, self.diagnoses = parameter, diagnoses


class Subject(ABC):
    """A loss as a function of flat weights. Its gradients are by name, for the parameters that train."""

    hand_name: str

    def __init__(self, module: nn.Module, x: Any) -> None:
        self.module, self.x = float64_copy(module), x
        self.parameters = dict(self.module.named_parameters())
        self.trained = [name for name, parameter in self.parameters.items() if parameter.requires_grad]
        if not self.trained:
            raise ValueError("this module has no parameter that trains, so there is no gradient to check")
        self.start = torch.cat([parameter.detach().flatten() for parameter in self.parameters.values()])
        self.symbols: dict[str, str] = {}  # the book's, if this is a dense net
        with suppress(ValueError):  # a hand-written gradient may be for a module that we could not train
            if not (network := inspect(self.module)).obstacle:
                self.symbols = dict(zip(self.parameters, parameter_symbols(network.plain_architecture), strict=True))

    def parts(self, flat: Tensor) -> dict[str, Tensor]:
        shapes = [tuple(parameter.shape) for parameter in self.parameters.values()]
        return dict(zip(self.parameters, unflatten(flat, shapes), strict=True))

    def move_to(self, flat: Tensor) -> None:
        for name, values in self.parts(flat).items():
            self.parameters[name].detach().copy_(values)

    @abstractmethod
    def losses(self, points: Tensor) -> Tensor:
        """The loss at each of [points, weights]."""

    def _at_each(self, points: Tensor, loss: Callable[[], Tensor]) -> Tensor:
        losses = []
        for flat in points:
            self.move_to(flat)
            losses.append(loss())
        return torch.stack(losses)

    @abstractmethod
    def gradients(self, flat: Tensor) -> tuple[dict[str, Tensor] | None, dict[str, Tensor]]:
        """By hand, if there is such a way, and by autograd."""

    def findings(self, flat: Tensor) -> list[Finding]:
        return []

    def diagnosis(
        self, flat: Tensor, by_hand: dict[str, Tensor], by_autograd: dict[str, Tensor], right: list[bool]
    ) -> tuple[tuple[Diagnosis, ...], list[str]]:
        """The slips in a wrong gradient or else, hints on where to look. `right` has one verdict a gradient."""
        return (), []


class NetSubject(Subject):
    hand_name = "the delta rule's backward pass"

    def __init__(self, net: nn.Module, loss: Loss, x: Tensor, y: Tensor, row_weights: Tensor | None) -> None:
        super().__init__(net, x)
        self.network, self.loss, self.y, self.row_weights = inspect(self.module), loss, y, row_weights

    def losses(self, points: Tensor) -> Tensor:
        architecture, weights = self.network.plain_architecture, 1 if self.row_weights is None else self.row_weights
        losses = []
        for part in points.split(max(1, 2**22 // (len(self.x) * sum(architecture.sizes)))):
            s, a = autograd.forward(architecture.with_weights(part), self.x)
            losses.append((self.loss.terms(s, a, self.y).sum(-1) * weights).mean(-1))
        return torch.cat(losses)

    def gradients(self, flat: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        self.move_to(flat)
        by_hand, by_autograd = (
            ways.gradient(self.network, self.loss, self.x, self.y, self.row_weights, way) for way in ways.METHODS
        )
        return by_hand, by_autograd

    def findings(self, flat: Tensor) -> list[Finding]:
        linears = [name for name, part in self.module.named_modules() if isinstance(part, nn.Linear)]
        titles = [layer_title(index, name) for index, name in enumerate(linears)]
        layers = self.network.plain_architecture.with_weights(flat)
        return list(check_formulas(layers, titles, self.loss, self.x, self.y))


class TapeSubject(Subject):
    """A module that runs its own forward. Dropout keeps one set of masks."""

    hand_name = "the delta rule's backward pass"

    def __init__(
        self, module: nn.Module, loss: Loss | Objective, x: Tensor, y: Tensor, row_weights: Tensor | None
    ) -> None:
        super().__init__(module, x)
        self.problem = inspect(self.module), loss, x, y, row_weights

    def losses(self, points: Tensor) -> Tensor:
        return self._at_each(points, lambda: modules.forward(*self.problem).lowered / len(self.x))

    def gradients(self, flat: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        self.move_to(flat)
        return ways.gradient(*self.problem, "delta"), ways.gradient(*self.problem, "autograd")

    def findings(self, flat: Tensor) -> list[Finding]:
        self.move_to(flat)
        return check_layers(self.module, lambda: modules.forward(*self.problem))


class ModuleSubject(Subject):
    """Without a `gradient` function, the hand-written part is a custom `torch.autograd.Function` inside.

    `objective(module)` is the loss of a copy of the module. A dense net also brings its `problem`, so that slips in
    its backward pass can be named. `rate` is given if the gradient is read off a step of gradient descent.
    """

    hand_name = "the hand-written gradient function"

    def __init__(
        self,
        module: nn.Module,
        objective: Callable,
        x: Any,
        y: Any,
        gradient: Callable | None,
        problem: DenseProblem | None = None,
        rate: float | None = None,
    ) -> None:
        super().__init__(module, x)
        self.objective, self.y, self.gradient, self.problem, self.rate = objective, y, gradient, problem, rate
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            first, second = self.losses(self.start.expand(2, -1))
        if first != second and first.isfinite():
            raise ValueError("this module answers differently each time; with dropout, call module.eval() first")

    def losses(self, points: Tensor) -> Tensor:
        return self._at_each(points, self._loss)

    def _loss(self) -> Tensor:
        loss = self.objective(self.module)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError("loss(output, y) must return a tensor of one number")
        return loss.reshape(())

    def gradients(self, flat: Tensor) -> tuple[dict[str, Tensor] | None, dict[str, Tensor]]:
        self.move_to(flat)
        with torch.enable_grad():
            leaves = [self.parameters[name] for name in self.trained]
            by_autograd = dict(
                zip(self.trained, torch.autograd.grad(self._loss(), leaves, materialize_grads=True), strict=True)
            )
        if self.gradient is None:
            return None, by_autograd
        self.module.zero_grad()
        # The function may well update the weights, so it gets a copy. The copy keeps `requires_grad`, from which
        # the function may learn which parameters train.
        fresh = copy_of(self.module)
        with torch.no_grad():
            return self._fitted(self.gradient(fresh, self.x, self.y)), by_autograd

    def diagnosis(
        self, flat: Tensor, by_hand: dict[str, Tensor], by_autograd: dict[str, Tensor], right: list[bool]
    ) -> tuple[tuple[Diagnosis, ...], list[str]]:
        problem = self.problem
        if problem:
            problem = problem._replace(layers=inspect(self.module).plain_architecture.with_weights(flat))
        labels = {name: self.symbols.get(name, name) for name in self.parameters}
        rows = len(problem.x) if problem else len(self.x) if getattr(self.x, "ndim", 0) else 1
        diagnoses = diagnose(Case(by_hand, by_autograd, rows, labels, problem, self.rate))
        traceable = not diagnoses and len(right) == len(labels)
        return diagnoses, [where_to_look(problem, right)] if problem and traceable else []

    def _fitted(self, given: Any) -> dict[str, Tensor]:
        if given is None:
            raise WrongGradient(self.trained[0], "it returns None", MISSING_RETURN)
        if not isinstance(given, Iterable):
            raise WrongGradient(self.trained[0], f"it returns {given!r}, and not one gradient for each parameter")
        if not isinstance(given, Mapping):
            given = [given] if isinstance(given, Tensor) else list(given)
            if len(given) == len(self.parameters):
                given = list(compress(given, (name in self.trained for name in self.parameters)))
            given = dict(zip(self.trained, given, strict=False))
        fitted = {}
        for name in self.trained:
            if given.get(name) is None:
                raise WrongGradient(name, f"it returns no gradient for {name!r}")
            fitted[name] = as_tensor(given[name], self.start.dtype, self.start.device, "the gradient").detach()
            if (found := tuple(fitted[name].shape)) != (wanted := tuple(self.parameters[name].shape)):
                swapped = [Diagnosis("transposed matrix", "Its rows and columns have changed places.")]
                reason = f"its gradient for {name!r} has shape {found}, not {wanted}"
                raise WrongGradient(name, reason, *swapped * (found == wanted[::-1]))
        return fitted
