"""A digest of what a function computes: the operations that it runs, with every number and tensor that it brings."""

import hashlib
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from retroprop.compiler.tracing import READS_VALUES, DispatchMode

_DEEPEST_CALL = 6


def fingerprint(run: Callable[..., Any], inputs: list[Tensor], sources: list[Any]) -> str:
    """Of run(*inputs), whatever the inputs' values. Unlike a trace, it takes any operation.

    Code that reads a tensor's values may have branches that did not run. Then the digest also covers the
    Python code of `sources`, the functions that `run` calls.
    """
    log = _Log(inputs)
    with _Reads() as reads, log:
        log.add(run(*inputs))
    if reads.seen:
        log.digest.update(describe(sources).encode())
    return log.digest.hexdigest()


class _Reads(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(func, "__name__", "") in READS_VALUES
        return func(*args, **(kwargs or {}))


class _Log(DispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._numbers = {id(tensor): (number, tensor) for number, tensor in enumerate(inputs)}

    def add(self, things: Any) -> None:
        for thing in tree_leaves(things):
            known = self._numbers.get(id(thing))
            self.digest.update((f"#{known[0]}" if known else describe(thing, 1)).encode())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.add((str(func), args, list(kwargs.items())))
        # The user's own stream of random numbers must stay where it is.
        draws = torch.Tag.nondeterministic_seeded in func.tags
        stream = torch.get_rng_state() if draws else None
        if func._schema.is_mutable and id(args[0]) not in self._numbers and isinstance(args[0], Tensor):
            args = (args[0].clone(), *args[1:])  # and so must a tensor that the function captures
        result = func(*args, **kwargs)
        if stream is not None:
            torch.set_rng_state(stream)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._numbers.setdefault(id(tensor), (len(self._numbers), tensor))
        return result


def describe(thing: Any, depth: int = _DEEPEST_CALL) -> str:
    """Its contents, in words that are the same in every process."""
    deeper = partial(describe, depth=depth - 1)
    match thing:
        case Tensor():
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                return f"{thing.dtype}{describe(thing.detach().cpu().double().numpy(), 1)}"
        case np.ndarray():
            return f"{thing.shape}{hashlib.sha256(thing.tobytes()).hexdigest()}"
        case str() | bytes() | int() | float() | np.generic() | torch.dtype() | None:
            return f"{thing!r};"
        case list() | tuple() if depth:
            return "".join(describe(item, depth - (item is thing)) for item in thing)
        case dict() if depth:
            return deeper(list(thing.items()))
        case partial() if depth:
            return deeper([thing.func, thing.args, thing.keywords])
        case MethodType() if depth:
            return deeper([thing.__func__, thing.__self__])
        case CodeType() if depth:
            return deeper([thing.co_code, thing.co_consts, thing.co_names])
        case FunctionType() if depth and not (thing.__module__ or "").startswith("torch"):
            cells = [cell.cell_contents for cell in thing.__closure__ or () if cell != CellType()]
            named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
            return deeper([thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, named])
    if depth and not hasattr(thing, "__name__") and hasattr(thing, "__dict__"):
        return deeper([vars(thing), getattr(type(thing), "forward", None), getattr(type(thing), "__call__", None)])  # noqa: B004
    return getattr(thing, "__name__", type(thing).__name__)
