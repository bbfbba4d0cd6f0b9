"""The two tables that the delta way reads: backward rules, and compound layers built from simple operations.

In a rule, `e` is the error ∂E/∂a at the operation's output `a`, and the operation's own arguments follow. The
rule gives ∂E/∂x for one argument x. Where x was broadcast, the caller sums that over the repeats.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

BACKWARD: dict[str, tuple[Callable | None, ...]] = {}  # by the operation's ATen name: a rule for each argument


class Compound(NamedTuple):
    build: Callable  # returns NotImplemented for options that it does not cover
    draws: Callable[..., Any]  # whether these arguments ask for dropout


COMPOUND: dict[Callable, Compound] = {}


def backward_of(names: str, *rules: Callable | None) -> None:
    BACKWARD.update(dict.fromkeys(names.split(), rules))


def stands_for(*functions: Callable, draws: Callable[..., Any] = lambda *_, **__: False) -> Callable:
    def register(build: Callable) -> Callable:
        COMPOUND.update(dict.fromkeys(functions, Compound(build, draws)))
        return build

    return register
