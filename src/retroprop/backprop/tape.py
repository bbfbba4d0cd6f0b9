"""The delta rule for any module. It never calls autograd.

The forward pass notes each operation on a tape. The backward pass then walks the tape from its end, and each
operation's hand-derived rule passes the error on to its arguments.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from retroprop.compiler.tracing import DispatchMode
from retroprop.formulas.by_hand import current
from retroprop.layers.rules import BACKWARD

_REMEDY = "; write that part as an rp.Layer with its backward, or use method='autograd'"


class NoRule(ValueError):
    """The delta way cannot pass an error back through this."""


@dataclass(eq=False)
class _Value:
    """A tensor that depends on a parameter, and the error ∂E/∂tensor that has reached it so far."""

    tensor: Tensor
    error: Tensor | None = None


class _Entry(NamedTuple):
    backward: Callable[..., Sequence]  # (e, a, *arguments) → the errors of the arguments
    arguments: tuple  # in which `_Value`s stand for their tensors
    results: Any


def gradients(total: Callable[[], Tensor], parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Of the number that total() computes. A parameter that it does not use gets None."""
    tape = _Tape(parameters)
    with _unseen_by_autograd(parameters), tape.recording():
        result = total()
    with torch.no_grad():
        tape.walk_back(result)
    return [value.error for value in tape.parameters]


class _Tape(DispatchMode):
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.parameters = [_Value(parameter) for parameter in parameters]
        self._values = {id(value.tensor): value for value in self.parameters}
        self._entries: list[_Entry] = []
        self._overwritten: dict[int, tuple[Tensor, set[int]]] = {}  # by memory: the tensors that are up to date
        self._paused = False

    def walk_back(self, total: Tensor) -> None:
        if id(total) in self._values:
            self._values[id(total)].error = torch.ones_like(total)
        for backward, arguments, results in reversed(self._entries):
            if all(value.error is None for value in tree_leaves(results) if isinstance(value, _Value)):
                continue
            e = tree_map_only(_Value, lambda v: torch.zeros_like(v.tensor) if v.error is None else v.error, results)
            for argument, error in zip(arguments, backward(e, *_tensors((results, *arguments))), strict=False):
                for value, own in (
                    zip(argument, error, strict=True) if isinstance(argument, list) and error else [(argument, error)]
                ):
                    if isinstance(value, _Value) and own is not None:
                        own = own.sum_to_size(value.tensor.shape).to(value.tensor.dtype)
                        value.error = own if value.error is None else value.error + own

    @contextmanager
    def recording(self) -> Iterator[None]:
        before, current.tape = current.tape, self
        try:
            with self, torch.enable_grad():  # so that the module's own no_grad() shows
                yield
        finally:
            current.tape = before

    def as_one_operation(self, owner: Any, forward: Callable, backward: Callable, given: tuple) -> Tensor:
        def complete(*values: Any) -> Sequence:
            errors = backward(*values)
            for place, (argument, error) in enumerate(zip(arguments, errors, strict=False)):
                if error is None and _depends(argument):
                    raise ValueError(f"{type(owner).__name__}.backward returned no error for input {place}")
            return errors

        arguments, was_paused, self._paused = self._noted(given), self._paused, True
        try:
            result = forward(*given)
            if not isinstance(result, Tensor):
                raise NoRule(f"the forward of {type(owner).__name__} must return one tensor")
            result = (
                result.clone() if any(_memory(result) == _memory(x) for x in given if isinstance(x, Tensor)) else result
            )
        finally:
            self._paused = was_paused
        if not was_paused and torch.is_grad_enabled() and _depends(arguments):
            self._entries.append(_Entry(complete, arguments, self._track(result)))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self._paused:
            return func(*args, **kwargs)
        if in_place := name.endswith("_") and not name.endswith("__"):
            self._keep_constants(args[0])
        arguments = self._noted(args)
        if not _depends((arguments, self._noted(tuple(kwargs.values())))):
            return func(*args, **kwargs)
        if not torch._C._is_fwd_grad_enabled():
            raise NoRule("the delta way cannot use the backward of a torch.autograd.Function" + _REMEDY)
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if in_place:
            name, arguments = name[:-1], (self._before_overwriting(args[0], name), *arguments[1:])
        result = func(*args, **kwargs)
        rules = BACKWARD.get(name)
        if any(isinstance(part, Tensor) and part.is_complex() for part in tree_leaves(result)):
            raise NoRule(f"the delta way has no backward for the complex numbers of {name.strip('_')}()" + _REMEDY)
        if rules == () or kwargs.get("rounding_mode") or not any(map(_is_real, tree_leaves(result))):
            return result
        has_rules = rules is not None and "out" not in kwargs and not _depends(self._noted(tuple(kwargs.values())))
        wanted = [_depends(argument) for argument in arguments]
        if not has_rules or any(want and not (rules[k : k + 1] or [None])[0] for k, want in enumerate(wanted)):  # type: ignore[index]
            raise NoRule(f"the delta way has no hand-derived backward for {name.strip('_')}()" + _REMEDY)

        def backward(*given: Any) -> list:
            named = {key: value for key, value in kwargs.items() if key != "rounding_mode"}
            return [rule(*given, **named) if want else None for rule, want in zip(rules, wanted, strict=False)]  # type: ignore[arg-type, misc]

        self._entries.append(_Entry(backward, arguments, tree_map(self._track, result)))
        if in_place:
            self._overwritten[_memory(result)] = result, {id(result)}
        return result

    def _track(self, result: Any) -> Any:
        if not _is_real(result):
            return result
        if _memory(result) in self._overwritten:  # a view of a tensor that is up to date
            self._overwritten[_memory(result)][1].add(id(result))
        self._values[id(result)] = _Value(result)
        return self._values[id(result)]

    def _noted(self, given: Sequence) -> tuple:
        def note(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [note(item) for item in x]
            if (
                self._overwritten
                and isinstance(x, Tensor)
                and id(x) not in self._overwritten.get(_memory(x), (0, [id(x)]))[1]
            ):
                raise NoRule("the delta way cannot follow a change in place to part of a tensor" + _REMEDY)
            return self._values.get(id(x), x) if isinstance(x, Tensor) else x

        return tuple(map(note, given))

    def _keep_constants(self, changed: Any) -> None:
        """Earlier operations get copies of their constants that are about to change."""
        memories = {_memory(tensor) for tensor in tree_leaves(changed)}

        def kept(x: Any) -> Any:
            if isinstance(x, list):
                return list(map(kept, x))
            return x.clone() if isinstance(x, Tensor) and _memory(x) in memories else x

        self._entries = [entry._replace(arguments=tuple(map(kept, entry.arguments))) for entry in self._entries]

    def _before_overwriting(self, tensor: Tensor, name: str) -> Any:
        """The rules of earlier operations need the old numbers, so their values become copies."""
        old = self._values.get(id(tensor))
        for key, value in list(self._values.items()):
            if _memory(value.tensor) == _memory(tensor):
                if value in self.parameters:
                    raise NoRule(f"the delta way cannot follow {name}() on a parameter" + _REMEDY)
                value.tensor = value.tensor.clone()
                del self._values[key]
        return old or tensor.clone()


def _is_real(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _depends(arguments: Any) -> bool:
    return any(map(_depends, arguments)) if isinstance(arguments, list | tuple) else isinstance(arguments, _Value)


def _tensors(things: Any) -> Any:
    return tree_map_only(_Value, lambda value: value.tensor, things)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


@contextmanager
def _unseen_by_autograd(parameters: Sequence[Tensor]) -> Iterator[None]:
    flags = [parameter.requires_grad for parameter in parameters]
    for parameter in parameters:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter, flag in zip(parameters, flags, strict=True):
            parameter.requires_grad = flag
