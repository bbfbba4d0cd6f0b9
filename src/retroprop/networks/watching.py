"""Tells within microseconds whether a module and its loss would still run the same operations."""

import dis
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ReferenceType

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from retroprop.formulas.activations import Activation
from retroprop.formulas.losses import Loss
from retroprop.networks.inspection import Network

_CONSTANTS = (int, float, str, bytes, range, slice, type(None), type(...), np.generic, torch.dtype, torch.device)
_LIBRARIES = ("torch", "retroprop", "math", "numpy", "builtins", "abc", "typing", "_operator")  # taken to be fixed
_UNREAD = ("__init__", "__dict__", "__weakref__", "__annotations__", "__annotate_func__", "_abc_impl")
_GLOBAL_HOOKS = [hooks for name, hooks in vars(torch_module).items() if name.startswith("_global_") and hooks == {}]
_form = attrgetter("shape", "dtype", "is_cpu", "requires_grad", "_backward_hooks")
_contents = attrgetter("cell_contents")
_END = (object(),)


class Watch:
    """Follows every attribute, container, global and closure that their code can reach.

    The weights' values may change freely. `unseen` names a thing that could change without notice, if there is one.
    """

    def __init__(self, network: Network, loss: Any) -> None:
        self.unseen: str | None = None
        self.weights = network.tensors
        self._empty: list[Any] = list(_GLOBAL_HOOKS)
        self._containers: list[Any] = []
        self._cells: list[CellType] = []
        self._scopes: list[dict] = []
        self._names: list[str] = []
        self._empty += [tensor._backward_hooks for tensor in self.weights if tensor._backward_hooks == {}]
        met: dict[int, Any] = {id(tensor): tensor for tensor in self.weights if tensor.dtype == network.dtype}
        waiting = [network.module, loss]
        while waiting:
            if id(thing := waiting.pop()) not in met:
                met[id(thing)] = thing
                waiting += self._reached_from(thing)
        self._held, self._forms = list(self._holdings()), list(map(_form, self.weights))

    def is_unchanged(self) -> bool:
        return (
            not any(self._empty)
            and all(map(is_, self._holdings(), self._held))
            and list(map(_form, self.weights)) == self._forms
        )

    def _holdings(self) -> Iterator[Any]:
        return chain(*self._containers, map(_contents, self._cells), map(dict.get, self._scopes, self._names), _END)

    def _reached_from(self, thing: Any) -> list[Any]:
        if isinstance(thing, (*_CONSTANTS, ReferenceType)) or _is_from_a_library(thing):
            return []
        match thing:
            case tuple() | frozenset():
                return list(thing)
            case list() | set() | dict():
                return self._followed(thing)
            case partial():
                return [thing.func, thing.args, thing.keywords]
            case MethodType():
                return [thing.__func__, thing.__self__]
            case staticmethod() | classmethod():
                return [thing.__func__]
            case property():
                return [thing.fget]
            case FunctionType():
                return self._read_by(thing)
            case Activation() | Loss():  # they are frozen
                return [getattr(thing, field.name) for field in fields(thing)]
            case type():
                self._containers.append(vars(thing).values())
                return [*thing.__bases__, *(value for name, value in vars(thing).items() if name not in _UNREAD)]
        if (
            hasattr(thing, "__dict__")
            and not isinstance(thing, Tensor | ModuleType)
            and not hasattr(thing, "__slots__")
        ):
            return [type(thing), vars(thing)]
        self.unseen = f"the module {thing.__name__}" if isinstance(thing, ModuleType) else f"a {type(thing).__name__}"
        return []

    def _followed(self, container: Any) -> list[Any]:
        view = container.values() if isinstance(container, dict) else container
        if container:
            self._containers.append(view)
        else:  # most of a module's are, and this test is quicker
            self._empty.append(container)
        return list(view)

    def _read_by(self, function: FunctionType) -> list[Any]:
        cells = [cell for cell in function.__closure__ or () if cell != CellType()]
        names = list(dict.fromkeys(self._globals_in(function.__code__)))
        self._cells += cells
        self._scopes += [function.__globals__] * len(names)
        self._names += names
        named = map(function.__globals__.get, names)
        return [function.__defaults__, function.__kwdefaults__, *map(_contents, cells), *named]

    def _globals_in(self, code: CodeType) -> Iterator[str]:
        for instruction in dis.get_instructions(code):
            if instruction.opname == "LOAD_GLOBAL":
                yield instruction.argval
            elif instruction.opname == "IMPORT_NAME":
                self.unseen = f"the module {instruction.argval}"
            elif isinstance(instruction.argval, CodeType):
                yield from self._globals_in(instruction.argval)


def _is_from_a_library(thing: Any) -> bool:
    is_code = isinstance(thing, type | FunctionType | BuiltinFunctionType)
    home = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ if is_code else None
    return (home or "").partition(".")[0] in _LIBRARIES
