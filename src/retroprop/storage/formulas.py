"""Formulas in a file are names and numbers. A user's own is code, so `load` has to be given it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from retroprop.formulas.activations import ACTIVATIONS, Activation, leaky_relu
from retroprop.formulas.catalogue import family_of, name_of, takes
from retroprop.formulas.losses import LOSSES, Loss, Objective, huber
from retroprop.formulas.schedules import Schedule
from retroprop.formulas.step import Step, perceptron_loss, step_activation
from retroprop.formulas.updates import UPDATE_RULES, UpdateRule, adam, rmsprop
from retroprop.training.config import SEARCHES
from retroprop.training.problem import Search

_BUILT_IN: dict[str, dict[str, Any]] = {
    "activation": ACTIVATIONS.entries,
    "loss": LOSSES.entries,
    "optimizer": UPDATE_RULES.entries | SEARCHES,
    "schedule": {},
}
# The families that take arguments. A file that names none means the first of its kind.
_FACTORIES: dict[str, dict[str, Callable]] = {
    "activation": {"leaky_relu": leaky_relu},
    "loss": {"huber": huber},
    "optimizer": {"adam": adam, "adamw": adam, "rmsprop": rmsprop},
    "schedule": {"schedule": Schedule},
}
_KINDS = {Activation: "activation", Loss: "loss", Objective: "loss", UpdateRule: "optimizer", Search: "optimizer"}


def reference(formula: Any) -> dict[str, Any]:
    kind, name = _kind_and_name(formula)
    if isinstance(formula, Schedule):
        return {"kind": kind, "arguments": list(asdict(formula).values())}
    if isinstance(formula, Objective) or kind in ("schedule", "learning rule"):
        return {"kind": kind, "own": name}
    if _BUILT_IN[kind].get(name) == formula:
        return {"kind": kind, "built_in": name}
    function = _function_of(formula)
    step = getattr(function, "__self__", function)
    if isinstance(step, Step):
        return {"kind": kind, "step": asdict(step)}
    factory = _FACTORIES[kind].get(family := family_of(name))
    if factory and getattr(function, "func", None) is _function_of(_BUILT_IN[kind][family]).func:
        arguments = list(function.keywords.values())
        with suppress(TypeError, ValueError):  # a user's own partial of the same function may take other arguments
            if (rebuilt := factory(*arguments)) == formula and rebuilt.name == name:
                return {"kind": kind, "family": family, "arguments": arguments}
    return {"kind": kind, "own": name}


def resolve(stored: dict[str, Any], own: Iterable[Any]) -> Any:
    kind = stored["kind"]
    if "built_in" in stored:
        return _BUILT_IN[kind][stored["built_in"]]
    if "step" in stored:
        return (step_activation if kind == "activation" else perceptron_loss)(Step(**stored["step"]))
    if "arguments" in stored:
        families = _FACTORIES[kind]
        return families[stored.get("family", next(iter(families)))](*stored["arguments"])
    for given in own:
        formula = Objective(given) if kind == "loss" and callable(given) else given
        if _kind_and_name(formula) == (kind, stored["own"]):
            return formula
    raise MissingFormula(f"it uses your own {kind} {stored['own']!r}; pass that in: rp.load(path, formulas=[...])")


def check_distinct(formulas: Iterable[Any]) -> None:
    seen: dict[tuple[str, str], Any] = {}
    for formula in formulas:
        if "own" in reference(formula) and seen.setdefault(key := _kind_and_name(formula), formula) != formula:
            raise ValueError(f"two different {key[0]}s are named {key[1]!r}; give each its own name= to save them")


class MissingFormula(ValueError):
    pass


def _kind_and_name(formula: Any) -> tuple[str, str]:
    if kind := next((kind for family, kind in _KINDS.items() if isinstance(formula, family)), None):
        return kind, formula.name
    return "schedule" if takes(formula, 1) else "learning rule", name_of(formula, "custom")


def _function_of(formula: Any) -> Any:
    return getattr(formula, "value", None) or getattr(formula, "step", formula)
