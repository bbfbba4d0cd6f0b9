"""Reads a module's architecture and weights, and finds what only its own forward can honour."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, pairwise
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.prune import BasePruningMethod

from retroprop.formulas import activations
from retroprop.formulas.activations import IDENTITY, Activation, ActivationLayer
from retroprop.networks.architecture import Architecture, Dense, Layer, unflatten
from retroprop.networks.inputs import checked_dtype
from retroprop.networks.mlp import Layered

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_KNOWN_FORWARDS = ("torch.nn.", "retroprop.networks.", "retroprop.formulas.")
_own_hooks, _global_hooks = attrgetter(*_HOOKS), attrgetter(*(f"_global{hooks}" for hooks in _HOOKS))
Part = TypeVar("Part")


class _NotLayers(ValueError):
    """The module is not a plain stack of dense layers."""


@dataclass(frozen=True)
class Network:
    """A module as training sees it. Its flat weights are its parameters, and then the buffers that may change.

    `obstacle` names what only the module's own forward can honour. Without one, the `architecture` says it all.
    """

    module: nn.Module
    parameters: dict[str, nn.Parameter]
    obstacle: str | None
    architecture: Architecture | None = None
    last_linear: nn.Linear | None = None
    buffers: tuple[str, ...] = ()

    @property
    def plain_architecture(self) -> Architecture:
        if self.architecture is None:
            raise ValueError(
                f"this takes an MLP, a Perceptron or a plain nn.Sequential, and cannot honour {self.obstacle}"
            )
        return self.architecture

    @property
    def like(self) -> Tensor:
        return next(iter(self.parameters.values()))

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def tensors(self) -> list[Tensor]:
        """Buffers are looked up each time, since a forward may replace them."""
        return [*self.parameters.values(), *(owner._buffers[key] for owner, key in self._buffer_places)]

    @cached_property
    def _buffer_places(self) -> list[tuple[Any, str]]:
        places = (name.rpartition(".") for name in self.buffers)
        return [(self.module.get_submodule(path), key) for path, _, key in places]

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(tensor.shape) for tensor in self.tensors]

    @property
    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters.values()] + [False] * len(self.buffers)

    def read(self) -> Tensor:
        """A flat copy of the weights."""
        with torch.no_grad():
            return torch.cat([tensor.reshape(-1) for tensor in self.tensors])

    def write(self, flat: Tensor) -> None:
        with torch.inference_mode():  # the one mode that may write to ordinary and inference tensors alike
            tensors = self.tensors
            for tensor, values in zip(tensors, flat.split_with_sizes([t.numel() for t in tensors]), strict=True):
                tensor.copy_(values.view(tensor.shape))
        if self.obstacle:
            apply_masks(self.module)

    @cached_property
    def shares_memory(self) -> bool:
        return len({tensor.untyped_storage().data_ptr() for tensor in self.tensors}) < len(self.shapes)

    def with_shared_moves(self, before: Tensor, after: Tensor) -> Tensor:
        """Parameters that share memory, such as a matrix and its transpose, each add their move, as in torch.optim."""
        if not self.shares_memory:
            return after
        self.write(before)
        for parameter, move in compress(
            zip(self.tensors, unflatten(after - before, self.shapes), strict=True), self.trainable
        ):
            parameter.detach().add_(move)
        return self.read()

    def layers(self) -> list[Dense]:
        """The layers with the present weights, which record no graph."""
        detached = [parameter.detach() for parameter in self.parameters.values()]
        return self.plain_architecture.with_parameters(
            [part.clone() if part.is_inference() else part for part in detached]
        )

    def named(self, parts: Sequence[Part]) -> dict[str, Part]:
        """Of one part for each parameter, the trainable parameters' by name."""
        return dict(compress(zip(self.parameters, parts, strict=False), self.trainable))

    def hooks(self, kinds: Sequence[str] = _HOOKS) -> Iterator[str]:
        """Those of these kinds that a user has set, in words."""
        if any(getattr(torch_module, f"_global{kind}") for kind in kinds):
            yield "a global module hook"
        for name, part in self.module.named_modules():
            if not all(isinstance(hook, BasePruningMethod) for kind in kinds for hook in getattr(part, kind).values()):
                yield f"the hook on {_place(name, self.module)}"
        yield from (f"the hook on {name!r}" for name, part in self.parameters.items() if part._backward_hooks)

    def require_plain(self, who: str, remedy: str = "") -> None:
        if self.obstacle:
            raise ValueError(f"{who} cannot honour {self.obstacle}{remedy}")

    def require_delta_rule(self) -> None:
        if self.obstacle and (hook := next(self.hooks(("_backward_hooks", "_backward_pre_hooks")), None)):
            raise ValueError(f"the delta way cannot honour {hook}, which is autograd's; use method='autograd'")

    def require_trainable(self) -> None:
        if not any(self.trainable):
            raise ValueError("every parameter of this net is frozen, so there is nothing to train")


def inspect(module: nn.Module) -> Network:
    if not isinstance(module, nn.Module):
        raise ValueError(f"expected an nn.Module, such as an rp.MLP, not {type(module).__name__}")
    if not (parameters := dict(module.named_parameters())):
        raise ValueError(f"this {type(module).__name__} has no parameters")
    if any(map(nn.parameter.is_lazy, parameters.values())):
        raise ValueError("this module has lazy layers; call it once on a row, so that they find their sizes")
    if len({(parameter.dtype, parameter.device) for parameter in parameters.values()}) > 1:
        raise ValueError("the net's parameters differ in dtype or device; move it with net.to(...)")
    dtype = checked_dtype(next(iter(parameters.values())).dtype)
    try:
        pairs = _dense_layers(module)
        tensors = [_tensors_of(linear) for linear, _ in pairs]
    except _NotLayers as reason:
        return Network(module, parameters, str(reason), buffers=_changing_buffers(module, dtype))
    layers = tuple(_layer(*own, activation) for own, (_, activation) in zip(tensors, pairs, strict=True))
    used, architecture = [part for own in tensors for part in own if part is not None], Architecture(layers)
    obstacle = next(_obstacles(module, used, parameters), None)
    if obstacle and obstacle.startswith("the overridden") and not architecture.step:
        return Network(module, parameters, obstacle, buffers=_changing_buffers(module, dtype))
    for below, above in pairwise(layers):
        if below.outputs != above.inputs:
            raise ValueError(f"a layer of {below.outputs} outputs feeds one of {above.inputs} inputs")
    buffers = _changing_buffers(module, dtype) if obstacle else ()
    return Network(module, parameters, obstacle, architecture, pairs[-1][0], buffers)


@torch.no_grad()
def apply_masks(module: nn.Module) -> None:
    """A pruned layer's `weight` is a copy that only its forward renews, and further pruning ranks by it."""
    for part in module.modules():
        for hook in part._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod):
                hook(part, ())


def _changing_buffers(module: nn.Module, dtype: torch.dtype) -> tuple[str, ...]:
    """Statistics and counts. Tables of indices, and masks with infinities, count as constants."""
    return tuple(
        name
        for name, buffer in module.named_buffers()
        if buffer.numel()
        and (buffer.isfinite().all() if buffer.dtype == dtype else buffer.dtype == torch.int64 and not buffer.ndim)
    )


def _dense_layers(module: nn.Module) -> list[tuple[Any, Activation]]:
    if isinstance(module, Layered):
        return list(zip(module.layers, module.activations, strict=True))
    if isinstance(module, nn.Sequential | nn.Linear):
        return _sequential_pairs(module)
    raise _NotLayers(f"the forward of {type(module).__name__}")


def _place(name: str, module: nn.Module) -> str:
    return f"layer {name!r}" if name else type(module).__name__


def _tensors_of(linear: nn.Linear) -> tuple[Tensor, Tensor | None]:
    if not isinstance(linear, nn.Linear):
        raise _NotLayers(f"the layer {linear!r}")
    if "parametrizations" in linear._modules:  # reading its weight would run it
        raise _NotLayers(f"the parametrization of {linear._get_name()}")
    return linear.weight, linear.bias


def _layer(weight: Tensor, bias: Tensor | None, activation: Activation) -> Layer:
    outputs, inputs = weight.shape
    return Layer(
        inputs, outputs, activation, bias is not None, weight.requires_grad, bias is None or bias.requires_grad
    )


def _leaves(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, nn.Sequential):
        # named_children() would skip the second use of one activation module.
        for child_name, child in module._modules.items():
            assert child is not None
            yield from _leaves(child, f"{name}.{child_name}".lstrip("."))
    elif not isinstance(module, nn.Identity):
        yield name, module


def _sequential_pairs(module: nn.Module) -> list[tuple[nn.Linear, Activation]]:
    pairs: list[tuple[nn.Linear, Activation]] = []
    for name, leaf in _leaves(module):
        takes_activation = bool(pairs) and pairs[-1][1] is IDENTITY
        if isinstance(leaf, nn.Linear) and not (pairs and pairs[-1][1].row_wise):
            pairs.append((leaf, IDENTITY))
        elif takes_activation and (activation := _activation_of(leaf)):
            pairs[-1] = (pairs[-1][0], activation)
        else:
            raise _NotLayers(f"layer {name!r}, a {type(leaf).__name__}")
    return pairs


def _activation_of(module: nn.Module) -> Activation | None:
    match module:
        case ActivationLayer():
            return module.activation
        case nn.LeakyReLU():
            return activations.leaky_relu(module.negative_slope)
        case nn.Softplus(beta=1, threshold=20) | nn.GELU(approximate="none") | nn.Softmax(dim=-1 | 1 | None):
            pass
        case nn.ELU(alpha=1):
            pass
        case nn.Softplus() | nn.GELU() | nn.Softmax() | nn.ELU():
            return None
    # A torch layer goes by the built-in of its name, so a new built-in needs no entry here.
    own_class = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("torch.nn."))
    return activations.ACTIVATIONS.entries.get(own_class.__name__.lower())


def _obstacles(module: nn.Module, used: list[Tensor], parameters: dict) -> Iterator[str]:
    parts = list(module.named_modules())
    for name, part in parts:
        if "forward" in vars(part) or not type(part).forward.__module__.startswith(_KNOWN_FORWARDS):
            yield f"the overridden forward of {_place(name, module)}"
    if any(_global_hooks(torch_module)):
        yield "a global module hook"
    for name, part in parts:
        for hook in (hook for hooks in _own_hooks(part) for hook in hooks.values()):
            yield f"the {'pruning mask' if isinstance(hook, BasePruningMethod) else 'hook'} on {_place(name, module)}"
    for name, parameter in parameters.items():
        if parameter._backward_hooks:
            yield f"the hook on {name!r}"
    if len({tensor.data_ptr() for tensor in used}) < len(used):
        yield "tied weights"
    if list(map(id, used)) != list(map(id, parameters.values())):
        yield "parameters other than the layers' weights and biases"
