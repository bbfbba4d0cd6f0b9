"""Built-in formulas by name."""

import inspect
import math
from functools import partial
from numbers import Integral, Real
from typing import Any, Generic, Protocol, TypeVar


class Named(Protocol):
    @property
    def name(self) -> str: ...


Entry = TypeVar("Entry", bound=Named)


class Catalogue(Generic[Entry]):
    """The built-in formulas of one kind. Wherever a name is accepted, so is a user's own formula."""

    def __init__(self, kind: type[Entry], noun: str) -> None:
        self.kind, self.noun = kind, noun
        self.entries: dict[str, Entry] = {}

    def add(self, entry: Entry) -> Entry:
        self.entries[entry.name] = entry
        return entry

    def find(self, choice: str | Entry) -> Entry:
        if isinstance(choice, self.kind):
            return choice
        if isinstance(choice, str) and choice in self.entries:
            return self.entries[choice]
        names = ", ".join(self.entries)
        raise ValueError(f"unknown {self.noun} {choice!r}: use one of {names}, or an rp.{self.kind.__name__}")


class WithConstants(partial):
    """A function with its constants filled in. Unlike a plain `partial`, it equals another with equal constants."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WithConstants) and (self.func, self.keywords) == (other.func, other.keywords)

    def __hash__(self) -> int:
        return hash((self.func, frozenset(self.keywords.items())))


def plain_number(value: Any, name: str) -> Any:
    """Python's own int or float, which a file can hold, for a number that may be numpy's or torch's."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, Real) or math.isnan(number):
        raise ValueError(f"{name} must be a number, not {value!r}")
    return int(number) if isinstance(number, Integral) else float(number)


def family_of(name: str) -> str:
    """A formula's name without its constants. Formulas compare this, so that huber(2) equals huber(2.0)."""
    return name.partition("(")[0]


def takes(function: Any, count: int) -> bool:
    """Whether this is a function that can be called with this many arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # torch's own functions have no signature to read
        pass
    return True


def is_ours(function: Any) -> bool:
    """Whether this package defines the function. It then reads no variable that a user may change."""
    return (getattr(getattr(function, "func", function), "__module__", None) or "").startswith("retroprop.formulas.")


def name_of(function: object, fallback: str) -> str:
    """A function's own name, unless it is a lambda or has none."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else fallback
