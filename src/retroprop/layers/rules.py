"""The two tables that the delta way reads: backward rules, and compound layers built from simple operations.

In a rule, `e` is the error ∂E/∂a at the operation's output `a`, and the operation's own arguments follow. The
rule gives ∂E/∂x for one argument x. Where x was broadcast, the caller sums that over the repeats.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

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


class Pass(threading.local):
    """What the forward pass under way on this thread needs to know."""

    tape: Any = None  # set by the delta way
    masks: Any = None  # the source of dropout's masks


current = Pass()


def with_backward(name: str, forward: Callable[..., Tensor], backward: Callable[..., Sequence], *given: Any) -> Tensor:
    """forward(*given) as one operation. Only the delta way calls backward(e, a, *given), for all their errors."""
    return forward(*given) if current.tape is None else current.tape.as_one_operation(name, forward, backward, given)
