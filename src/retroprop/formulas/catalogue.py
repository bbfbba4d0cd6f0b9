"""Built-in formulas by name."""

import inspect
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
