"""Lets the library try a user's module out, and leave it as it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_RENEWED_BY_TORCH = ("_flat_weights", "_flat_weight_refs")  # a recurrent layer's list of its own parameters


@contextmanager
def preserved(module: nn.Module) -> Iterator[list[str]]:
    """Restores its weights, buffers and attributes, and torch's generator.

    The list then holds the names of the attributes and buffers that had changed.
    """
    parts = [(name, part, vars(part).copy(), _containers(part)) for name, part in module.named_modules()]
    tensors = [
        (name, tensor, tensor.detach().clone())
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
    ]
    stream, changed = torch.get_rng_state(), list[str]()
    try:
        yield changed
    finally:
        for name, part, attributes, containers in parts:
            moved = [
                key
                for key in vars(part).keys() | attributes.keys()
                if not _is_same(vars(part).get(key), attributes.get(key))
            ]
            moved += [key for key, contents in containers.items() if not _holds_the_same(attributes[key], contents)]
            is_own = [key not in _RENEWED_BY_TORCH and f"{key}_orig" not in part._parameters for key in moved]
            changed += [f"{name}.{key}".lstrip(".") for key, own in zip(moved, is_own, strict=True) if own]
            for key in moved:
                if key in containers:
                    attributes[key].clear()
                    (attributes[key].extend if isinstance(attributes[key], list) else attributes[key].update)(
                        containers[key]
                    )
            if moved:
                vars(part).clear()
                vars(part).update(attributes)
        for name, tensor, values in tensors:
            if not torch.equal(tensor, values) and not tensor.isnan().any():
                changed.append(name)
            with torch.inference_mode():
                tensor.copy_(values)
        if not torch.equal(stream, torch.get_rng_state()):
            torch.set_rng_state(stream)


def _containers(part: nn.Module) -> dict[str, Any]:
    return {key: value.copy() for key, value in vars(part).items() if isinstance(value, list | dict)}


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | tuple) and repr(a) == repr(b))


def _holds_the_same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and (
        not a or all(map(_is_same, *(c.values() if isinstance(c, dict) else c for c in (a, b))))
    )


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def copy_of(module: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses a pruned layer's `weight`, which is part of a graph."""
    tensors = (value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor))
    return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf})


def float64_copy(module: nn.Module) -> nn.Module:
    """On the module's own device, if that has float64."""
    twin = copy_of(module)
    return (twin.cpu() if any(parameter.is_mps for parameter in twin.parameters()) else twin).double()
