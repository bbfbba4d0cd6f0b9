"""Lets a function inside a module's forward bring its own hand-derived backward."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class ForwardPass(threading.local):
    """What the forward pass under way on this thread needs to know."""

    tape: Any = None  # set by the delta way, and by the checker
    draws: Any = None  # the source of dropout's masks


current = ForwardPass()


def with_backward(owner: Any, forward: Callable[..., Tensor], backward: Callable[..., Sequence], *given: Any) -> Tensor:
    """forward(*given) as one operation. Only the delta way calls backward(e, a, *given), for the errors of `given`."""
    return forward(*given) if current.tape is None else current.tape.as_one_operation(owner, forward, backward, given)
