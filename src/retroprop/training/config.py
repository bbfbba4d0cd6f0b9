"""How to train: the options that `train`, `compare`, `sweep` and the estimators share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

import numpy as np

from retroprop.backprop.feedback import check_feedback
from retroprop.compiler.layout import ceil_div
from retroprop.formulas.catalogue import takes
from retroprop.formulas.losses import LOSSES, SQUARED, Loss, Objective
from retroprop.formulas.schedules import Schedule
from retroprop.formulas.updates import SGD, UPDATE_RULES, UpdateRule, sgd_for
from retroprop.networks.architecture import Architecture
from retroprop.networks.initialisation import checked_seed
from retroprop.training.by_layer import ByLayer
from retroprop.training.levenberg_marquardt import LEVENBERG_MARQUARDT
from retroprop.training.perceptron import defaults as perceptron
from retroprop.training.perceptron.random_search import RANDOM_SEARCH
from retroprop.training.problem import Search
from retroprop.training.state import Counters

ENGINES = {"delta": ("kernel", "matrix", "cuda"), "autograd": ("compiled", "eager", "cuda")}
SEARCHES = {search.name: search for search in (LEVENBERG_MARQUARDT, RANDOM_SEARCH)}


@dataclass(frozen=True)
class Config:
    """Checked options, with every default filled in. `run.recipe` is one."""

    # What stands for the gradient.
    method: str = "delta"
    loss: Loss | Objective = SQUARED
    feedback: str = "exact"
    learning_rule: Callable | None = None
    l1: float | ByLayer = 0.0
    clip_norm: float | None = None
    # How the weights move.
    optimizer: UpdateRule | Search = SGD
    lr: float | ByLayer = SGD.lr
    momentum: float = 0.0
    weight_decay: float = 0.0
    schedule: Callable | None = None
    # The batches.
    batch_size: int | None = 1  # None is the full batch
    shuffle: bool = True
    shuffle_seed: int = 0  # also of dropout, of a source's rows and of the feedback's matrices
    steps_per_epoch: int | None = None  # for a source, which has no epochs of its own
    # When to stop.
    epochs: int = 1000
    updates: int | None = None  # if it is given, `epochs` is the number that these updates touch
    patience: int | None = None
    target_loss: float | None = None
    engine: str | None = None

    def __post_init__(self) -> None:
        check_method(self.method)
        if self.engine is not None and self.engine not in ENGINES[self.method]:
            raise ValueError(f"method={self.method!r} has the engines {ENGINES[self.method]}, not {self.engine!r}")
        for name in ("lr", "l1"):
            if isinstance(by_layer := getattr(self, name), Mapping):
                object.__setattr__(self, name, _checked_by_layer(name, by_layer))
        check_rate(max(self.lr.values()) if isinstance(self.lr, ByLayer) else self.lr)
        if not isinstance(self.l1, ByLayer):
            check_number("l1", self.l1, "that is 0 or more", lambda l1: l1 >= 0)
        if self.clip_norm is not None:
            check_number("clip_norm", self.clip_norm, "above 0", lambda norm: norm > 0)
        check_feedback(self.feedback)
        if self.learning_rule is not None and not takes(self.learning_rule, 2):
            raise ValueError(f"learning_rule is a function of (layers, y), not {self.learning_rule!r}")
        check_number("momentum", self.momentum, "from 0 up to, but not, 1", lambda momentum: 0 <= momentum < 1)
        check_number("weight_decay", self.weight_decay, "that is 0 or more", lambda decay: decay >= 0)
        if self.target_loss is not None:
            check_number("target_loss", self.target_loss, "or None", lambda _: True)
        check_count("epochs", self.epochs, least=0)
        check_count("updates", self.updates, least=0, optional=True)
        check_count("steps_per_epoch", self.steps_per_epoch, optional=True)
        check_count("batch_size", self.batch_size, optional=True)
        check_count("patience", self.patience, optional=True)
        if self.shuffle not in (True, False):
            raise ValueError(f"shuffle is True or False, not {self.shuffle!r}")
        if isinstance(self.schedule, str):
            Schedule.over(self.schedule, 1)
        elif self.schedule is not None and not callable(self.schedule):
            raise ValueError(f"schedule is a name, an rp.Schedule or a function of the epoch, not {self.schedule!r}")
        self._check_optimizer()

    def _check_optimizer(self) -> None:
        name = self.optimizer.name
        for option in ("momentum", "weight_decay", "schedule"):
            if getattr(self, option) and option not in self.optimizer.reads:
                raise ValueError(f"optimizer={name!r} takes no {option}")
        if not isinstance(self.optimizer, Search):
            return
        asked = {option: getattr(self, option) for option in ("l1", "clip_norm", "learning_rule")}
        asked |= {"feedback": self.feedback != "exact", "rate for each layer": isinstance(self.lr, ByLayer)}
        if refused := next(filter(asked.get, asked), None):
            raise ValueError(f"optimizer={name!r} takes no {refused}")
        if self.engine:
            raise ValueError(f"optimizer={name!r} is an engine of its own; leave engine= out")

    @classmethod
    def of(
        cls, architecture: Architecture | None, options: dict[str, Any], earlier: "Config | None" = None
    ) -> "Config":
        """The config for these options. The rest are the defaults, or an `earlier` run's. `spanning` completes it."""
        check_option_names(options, [field.name for field in fields(cls)])
        given = {name: value for name, value in options.items() if value is not None or name not in _NONE_IS_DEFAULT}
        given = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
        if "optimizer" in given:
            given["optimizer"] = find_optimizer(given["optimizer"])
        if "shuffle_seed" in given:
            given["shuffle_seed"] = checked_seed(given["shuffle_seed"], "shuffle_seed")
        if "epochs" in given and given.setdefault("updates", None) is not None:
            raise ValueError("give the run's length as epochs= or as updates=, not both")
        if given.get("batch_size") == "full":
            given["batch_size"] = None
        given["loss"] = find_loss(architecture, given.get("loss", earlier and earlier.loss))
        if earlier and given.get("method", earlier.method) != earlier.method:
            given.setdefault("engine", None)
        if earlier and given.get("optimizer", earlier.optimizer) == earlier.optimizer:
            config = replace(earlier, **given)
        elif earlier:
            raise ValueError(f"this run used {earlier.optimizer.name!r}; for another optimizer, leave resume= out")
        else:
            config = cls(**_defaults(architecture, given.get("optimizer", SGD)) | given)
        return config

    def spanning(self, epoch_rows: int, done: int = 0) -> "Config":
        """With the epochs that its updates take, and a schedule's bare name spread over those that follow `done`."""
        epochs, schedule = self.epochs, self.schedule
        if self.updates is not None:
            epochs = ceil_div(self.updates, ceil_div(epoch_rows, self.batch_rows(epoch_rows)))
        if isinstance(schedule, str):
            schedule = Schedule.over(schedule, epochs, done)
        is_same = epochs == self.epochs and schedule is self.schedule
        return self if is_same else replace(self, epochs=epochs, schedule=schedule)

    @property
    def rule(self) -> UpdateRule | Search:
        return sgd_for(self.momentum, self.weight_decay) if self.optimizer == SGD else self.optimizer

    @property
    def follows_gradient(self) -> bool:
        return self.feedback == "exact" and self.learning_rule is None

    @property
    def keeps_best(self) -> bool:
        return self.patience is not None or perceptron.counts_mistakes(self.loss)

    @property
    def confirms_target(self) -> bool:
        """Whether a running loss that reaches the target says too little about the net at the epoch's end."""
        return not (self.target_loss == 0 and perceptron.counts_mistakes(self.loss))

    def batch_rows(self, rows: int) -> int:
        asked = min(self.batch_size or rows, rows)
        return self.optimizer.batch_rows(asked) if isinstance(self.optimizer, Search) else asked

    def settings(self, validates: bool) -> Counters:
        return Counters(
            lr=1.0 if isinstance(self.lr, ByLayer) else self.lr,  # the step multiplies it by each layer's
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            target_loss=-math.inf if self.target_loss is None else self.target_loss,
            patience=self.patience or math.inf,
            keeps_best=float(self.patience is not None if validates else self.keeps_best),
        )


_NONE_IS_DEFAULT = ("lr", "loss", "optimizer", "epochs", "updates")


def _defaults(architecture: Architecture | None, optimizer: UpdateRule | Search) -> dict[str, Any]:
    defaults: dict[str, Any] = {"lr": optimizer.lr, "batch_size": None if optimizer.full_batch else 1}
    if optimizer.name == "nesterov":
        defaults["momentum"] = 0.9
    return defaults | (perceptron.options_for(optimizer) if architecture and architecture.step else {})


def _checked_by_layer(option: str, numbers: Mapping) -> ByLayer:
    if not numbers or not all(isinstance(name, str) for name in numbers):
        raise ValueError(f"{option} takes layers by name, as in {{'layers.0': 0.1, 'layers.1': 0.01}}, not {numbers!r}")
    for name, number in numbers.items():
        check_number(f"{option}[{name!r}]", number, "that is 0 or more", lambda number: number >= 0)
    return ByLayer({name: float(number) for name, number in numbers.items()})


def find_optimizer(choice: Any) -> UpdateRule | Search:
    if isinstance(choice, Search):
        return choice
    if isinstance(choice, str) and choice in SEARCHES:
        return SEARCHES[choice]
    try:
        return UPDATE_RULES.find(choice)
    except ValueError as error:
        raise ValueError(str(error).replace(", or an", f", {', '.join(SEARCHES)}, or an")) from None


def find_loss(architecture: Architecture | None, choice: Any) -> Loss | Objective:
    if architecture and architecture.step:
        return perceptron.loss_for(architecture, choice)
    if isinstance(choice, type):
        raise ValueError(f"loss={choice.__name__} is a class; pass {choice.__name__}()")
    if callable(choice) or isinstance(choice, Objective):
        return Objective(choice) if callable(choice) else choice
    if not architecture:
        return LOSSES.find(choice or SQUARED)
    loss, output = LOSSES.find(choice or SQUARED), architecture.output
    if loss.paired_with and output.name != "identity" and output != loss.paired_with:
        wanted = loss.paired_with.name
        raise ValueError(f"loss={loss.name!r} needs output={wanted!r} (or 'identity', for logits), not {output.name!r}")
    if (loss.paired_with or output).row_wise and architecture.sizes[-1] == 1:
        raise ValueError("a softmax over one output is always 1; use a sigmoid with loss='binary_cross_entropy'")
    return loss


def check_method(method: str) -> None:
    if not isinstance(method, str) or method not in ENGINES:
        raise ValueError(f"method is 'delta' or 'autograd', not {method!r}")


def check_number(name: str, value: Any, wanted: str, holds: Callable[[float], bool]) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value) or not holds(float(value)):
        raise ValueError(f"{name} must be a finite number {wanted}, not {value!r}")


def check_rate(lr: Any) -> None:
    check_number("the learning rate lr", lr, "above 0", lambda rate: rate > 0)


def check_count(name: str, value: Any, least: int = 1, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")


def check_option_names(given: Any, known: list[str]) -> None:
    for name in given:
        if name not in known:
            near = get_close_matches(name, known, 1) or (["lr"] if "rate" in name else [])
            hint = f"did you mean {near[0]!r}?" if near else f"the options are {', '.join(known)}"
            raise TypeError(f"unknown option {name!r}: {hint}")


def engines_by_method(engine: str | Sequence[str] | None) -> dict[str, str | None]:
    """Sorts the named engines to their ways."""
    names = [engine] if isinstance(engine, str) else list(engine or ())
    if unknown := set(names).difference(*ENGINES.values()):
        raise ValueError(f"unknown engine {unknown.pop()!r}: the engines are {ENGINES}")
    by_method = {method: [name for name in names if name in own] for method, own in ENGINES.items()}
    if any(len(own) > 1 for own in by_method.values()):
        raise ValueError(f"engine= names at most one engine for each way, not {names}")
    return {method: own[0] if own else None for method, own in by_method.items()}
