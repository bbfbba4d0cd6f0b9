"""`backward`, for a training loop of the user's own."""

import warnings
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from retroprop.api.compiled_calls import Answer, Call, CompiledFunction, Memory, Noise, versions_kept
from retroprop.backprop.ways import mode_for
from retroprop.networks.architecture import unflatten
from retroprop.networks.inspection import inspect
from retroprop.training import step
from retroprop.training.config import check_method, find_loss
from retroprop.training.engines.compiled.direct import CompiledGradient, DirectKernel
from retroprop.training.module_data import checker_for
from retroprop.training.problem import Problem


def backward(net: nn.Module, x: Any, y: Any, *, loss: Any = None, method: str = "delta") -> Tensor:
    """Adds the gradient of the rows' mean loss to each parameter's `.grad`, and returns that loss.

    It stands for a forward pass and `loss.backward()`, and is compiled for small nets on a CPU.

    >>> import retroprop as rp
    >>> net = rp.MLP([1, 1], init="zeros")
    >>> rp.backward(net, [[2.0]], [[1.0]]), net.layers[0].weight.grad
    (tensor(0.1250), tensor([[-0.2500]]))
    """
    if getattr(x, "requires_grad", False) or getattr(y, "requires_grad", False):
        raise ValueError("backward fills only the net's own gradients; detach x and y, or put their makers in the net")
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return backward(net, x, y, loss=loss, method=method)
    parameters, gradients, mean_loss = _backward(net, x, y, loss, method)
    for parameter, gradient in zip(parameters.tensors, gradients, strict=True):
        if parameter.grad is None:  # torch's optimisers expect it in the parameter's layout
            parameter.grad = gradient if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient)
        else:
            parameter.grad.add_(gradient)
        for hook in list(hooks.values()) if (hooks := parameter._post_accumulate_grad_hooks) else ():
            with torch.no_grad():
                hook(parameter)
    return mean_loss


class _Moved:
    """The parameters that get a gradient. They are no part of the result that the kernel's check compares."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors


class _Backward(CompiledFunction):
    def checked(self, net: nn.Module, x: Any, y: Any, loss: Any, method: str) -> Call:
        network = inspect(net)
        network.require_trainable()
        check_method(method)
        found = find_loss(network.architecture, loss)
        with versions_kept(network):
            return Call(network, found, checker_for(network, found)(x, y, ""), method)

    def noise(self, salt: int, calls: int) -> Noise:
        return (torch.initial_seed() ^ salt) % 2**31, calls % 2**31

    def in_eager_torch(self, call: Call, noise: Noise) -> tuple:
        problem, weights = call.problem(), call.network.tensors
        seed, update = torch.tensor(noise, dtype=torch.int32, device=problem.device)
        with mode_for(call.method):
            found = step.gradient(problem, [part.detach() for part in weights], *call.examples, None, (seed, update))
        gradients = [part / problem.rows for part in compress(unflatten(found.flat, problem.shapes), found.moves)]
        return _Moved(list(compress(weights, found.moves))), gradients, found.loss / problem.rows

    def compiled(self, call: Call, problem: Problem) -> tuple[DirectKernel, Answer]:
        kernel = CompiledGradient(problem)
        moved = _Moved([call.network.tensors[slot] for slot in kernel.moved])
        return kernel, lambda results, _: (moved, results[:-1], results[-1])

    def fell_back(self, memory: Memory, reason: str) -> None:
        if reason not in memory.notes:
            memory.notes.add(reason)
            warnings.warn(f"backward runs in the slower eager torch, as {reason}", RuntimeWarning, stacklevel=5)


_backward = _Backward()
