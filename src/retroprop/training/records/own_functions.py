"""A user's own functions of the net, as records."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retroprop.networks.architecture import unflatten
from retroprop.networks.inspection import Network, inspect
from retroprop.networks.preserving import in_eval_mode, preserved

_NETS_AT_ONCE = 256


def evaluate_on_nets(
    functions: dict[str, Callable], net: nn.Module, weights: Tensor, together: bool
) -> dict[str, np.ndarray]:
    """[nets, …] for each function. It sees `net` in eval mode with each of these weights, or all `together`."""
    network, found = inspect(net), {}
    with preserved(net), in_eval_mode(net):
        for name, function in functions.items():
            if together and len(weights) > 1:
                with suppress(Exception), torch.no_grad():  # vmap cannot follow all code; a real error comes again
                    found[name] = _as_numbers(_for_all(function, network, weights), name)
            if name not in found:
                found[name] = _one_by_one(function, network, weights, name)
    return found


class _Applied(nn.Module):
    def __init__(self, net: nn.Module, function: Callable) -> None:
        super().__init__()
        self.net, self.apply_to = net, lambda net: function(net)  # a function that is a module stays unregistered

    def forward(self) -> Any:
        return self.apply_to(self.net)


def _for_all(function: Callable, network: Network, weights: Tensor) -> Tensor:
    names = [f"net.{name}" for name in (*network.parameters, *network.buffers)]
    applied, parts = (
        _Applied(network.module, function),
        dict(zip(names, unflatten(weights, network.shapes), strict=True)),
    )
    return torch.vmap(lambda own: torch.func.functional_call(applied, own), chunk_size=_NETS_AT_ONCE)(parts)


def _one_by_one(function: Callable, network: Network, weights: Tensor, name: str) -> np.ndarray:
    answers = []
    for own in weights:
        network.write(own)
        with torch.enable_grad():
            answers.append(_as_numbers(function(network.module), name))
    if len({answer.shape for answer in answers}) > 1:
        raise ValueError(f"the record {name!r} must have one shape at every moment")
    return np.stack(answers)


def _as_numbers(answer: Any, name: str) -> np.ndarray:
    """A copy, since the answer may be a view of the weights."""
    if isinstance(answer, list | tuple) and answer:
        return np.stack([_as_numbers(entry, name) for entry in answer])
    values = answer.detach().cpu().numpy() if isinstance(answer, Tensor) else np.asarray(answer)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"the record {name!r} must return a number or a tensor, not {type(answer).__name__}")
    return values.astype(values.dtype if values.dtype.kind == "f" else np.float64)
