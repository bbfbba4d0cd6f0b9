"""Reads a module's architecture and weights, and finds what only eager autograd could honour."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from operator import attrgetter
from typing import Any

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
_own_hooks, _global_hooks = attrgetter(*_HOOKS), attrgetter(*(f"_global{hooks}" for hooks in _HOOKS))


@dataclass(frozen=True)
class Network:
    """A module as training sees it.

    `obstacle` names what only the module's own forward can honour. `masks` holds, by the parameter's place, the
    masks of `torch.nn.utils.prune`.
    """

    module: nn.Module
    architecture: Architecture
    parameters: dict[str, nn.Parameter]
    last_linear: nn.Linear
    obstacle: str | None
    masks: dict[int, Tensor]

    @property
    def special(self) -> str | None:
        """What its architecture and weights alone do not describe."""
        return self.obstacle or ("the hook of a pruning mask" if self.masks else None)

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.parameters.values())).dtype

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(parameter.shape) for parameter in self.parameters.values()]

    @property
    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters.values()]

    def read(self) -> Tensor:
        """A flat copy of the weights."""
        return torch.cat([parameter.detach().reshape(-1) for parameter in self.parameters.values()])

    def write(self, flat: Tensor) -> None:
        with torch.inference_mode():  # the one mode that may write to ordinary and inference tensors alike
            for parameter, values in zip(self.parameters.values(), unflatten(flat, self.shapes), strict=True):
                parameter.copy_(values)
        if self.masks:
            self._apply_masks()

    @torch.no_grad()
    def _apply_masks(self) -> None:
        """A pruned layer's `weight` is a copy that only its forward renews, and further pruning ranks by it."""
        for part in self.module.modules():
            for hook in part._forward_pre_hooks.values():
                if isinstance(hook, BasePruningMethod):
                    hook(part, ())

    def with_shared_moves(self, before: Tensor, after: Tensor) -> Tensor:
        """Parameters that share memory, such as a matrix and its transpose, each add their move, as in torch.optim."""
        parameters = list(self.parameters.values())
        if len({parameter.untyped_storage().data_ptr() for parameter in parameters}) == len(parameters):
            return after
        self.write(before)
        for parameter, move in compress(
            zip(parameters, unflatten(after - before, self.shapes), strict=True), self.trainable
        ):
            parameter.detach().add_(move)
        return self.read()

    def layers(self) -> list[Dense]:
        """The layers with the present weights, which record no graph."""
        detached = self.masked([parameter.detach() for parameter in self.parameters.values()])
        return self.architecture.with_parameters([part.clone() if part.is_inference() else part for part in detached])

    def masked(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """One part for each parameter, with zeros where it is pruned."""
        return [part * self.masks[k] if k in self.masks else part for k, part in enumerate(parts)]

    def named(self, parts: Sequence[Tensor]) -> dict[str, Tensor]:
        """Of one part for each parameter, the trainable parameters' by name."""
        return dict(compress(zip(self.parameters, parts, strict=True), self.trainable))

    def require_plain(self, who: str, remedy: str = "; method='autograd' trains such a net") -> None:
        if self.special:
            raise ValueError(f"{who} cannot honour {self.special}{remedy}")

    def require_delta_rule(self) -> None:
        if self.obstacle:
            self.require_plain("the delta way")

    def require_trainable(self) -> None:
        if not any(self.trainable):
            raise ValueError("every parameter of this net is frozen, so there is nothing to train")


def copy_of(module: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses a pruned layer's `weight`, which is part of a graph."""
    tensors = (value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor))
    return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf})


def inspect(module: nn.Module) -> Network:
    if isinstance(module, Layered):
        pairs: list[tuple[Any, Activation]] = list(zip(module.layers, module.activations, strict=True))
    elif isinstance(module, nn.Sequential | nn.Linear):
        pairs = _sequential_pairs(module)
    else:
        raise ValueError(f"expected an MLP, a Perceptron or an nn.Sequential, not {type(module).__name__}")
    parameters = dict(module.named_parameters())
    if len({(parameter.dtype, parameter.device) for parameter in parameters.values()}) > 1:
        raise ValueError("the net's parameters differ in dtype or device; move it with net.to(...)")
    checked_dtype(next(iter(parameters.values())).dtype)
    tensors = [_tensors_of(linear) for linear, _ in pairs]
    layers = tuple(_layer(*own, activation) for own, (_, activation) in zip(tensors, pairs, strict=True))
    for below, above in pairwise(layers):
        if below.outputs != above.inputs:
            raise ValueError(f"a layer of {below.outputs} outputs feeds one of {above.inputs} inputs")
    used = [part for own in tensors for part in own if part is not None]
    obstacle = next(_obstacles(module, used, parameters), None)
    if obstacle:
        return Network(module, Architecture(layers), parameters, pairs[-1][0], obstacle, {})
    names = {id(parameter): name for name, parameter in parameters.items()}
    ordered = {names[id(part)]: parameters[names[id(part)]] for part in used}  # pruning changes a layer's own order
    masks = {k: module.get_buffer(name[:-4] + "mask") for k, name in enumerate(ordered) if name.endswith("_orig")}
    return Network(module, Architecture(layers), ordered, pairs[-1][0], None, masks)


def _tensors_of(linear: nn.Linear) -> tuple[Tensor, Tensor | None]:
    if not isinstance(linear, nn.Linear):
        raise ValueError(f"{linear!r} is not supported: layers must be nn.Linear")
    pruned = {hook._tensor_name for hook in linear._forward_pre_hooks.values() if isinstance(hook, BasePruningMethod)}
    weight, bias = (getattr(linear, f"{name}_orig" if name in pruned else name) for name in ("weight", "bias"))
    return weight, bias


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
        if pairs and pairs[-1][1].row_wise:
            raise ValueError(f"layer {name!r}, {leaf!r}, follows a softmax, which only the last layer takes")
        if isinstance(leaf, nn.Linear):
            pairs.append((leaf, IDENTITY))
            continue
        activation = _activation_of(leaf)
        if activation is None:
            raise ValueError(
                f"layer {name!r}, {leaf!r}, is not supported: use nn.Linear and known activations, "
                "or rp.Activation(value, slope).module() for your own"
            )
        if not pairs or pairs[-1][1] is not IDENTITY:
            raise ValueError(f"layer {name!r}, {leaf!r}, must come straight after an nn.Linear")
        pairs[-1] = (pairs[-1][0], activation)
    if not pairs:
        raise ValueError("this nn.Sequential has no nn.Linear layer")
    return pairs


def _activation_of(module: nn.Module) -> Activation | None:
    match module:
        case ActivationLayer():
            return module.activation
        case nn.LeakyReLU():
            return activations.leaky_relu(module.negative_slope)
        case nn.Softplus(beta=1, threshold=20) | nn.GELU(approximate="none") | nn.Softmax(dim=-1 | 1 | None):
            pass
        case nn.Softplus() | nn.GELU() | nn.Softmax():
            return None
    # A torch layer goes by the built-in of its name, so a new built-in needs no entry here.
    own_class = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("torch.nn."))
    return activations.ACTIVATIONS.entries.get(own_class.__name__.lower())


def _obstacles(module: nn.Module, used: list[Tensor], parameters: dict) -> Iterator[str]:
    if any(_global_hooks(torch_module)):
        yield "a global module hook"
    for name, part in module.named_modules():
        where = f"layer {name!r}" if name else type(module).__name__
        if "parametrizations" in part._modules:
            yield f"the parametrization of {where}"
        if not all(isinstance(hook, BasePruningMethod) for hooks in _own_hooks(part) for hook in hooks.values()):
            yield f"the hook on {where}"
        if "forward" in vars(part) or not type(part).forward.__module__.startswith(("torch.nn.", "retroprop.")):
            yield f"the overridden forward of {where}"
    for name, parameter in parameters.items():
        if parameter._backward_hooks:
            yield f"the hook on {name!r}"
    if len({tensor.data_ptr() for tensor in used}) < len(used):
        yield "tied weights"
    if set(map(id, used)) != set(map(id, parameters.values())):
        yield "parameters other than the layers' weights and biases"
