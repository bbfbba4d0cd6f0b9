"""Nets and ensembles, to and from a header and tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from retroprop.networks.architecture import Architecture, Layer
from retroprop.networks.building import build
from retroprop.networks.ensemble import Ensemble
from retroprop.networks.inspection import inspect
from retroprop.networks.preserving import copy_of
from retroprop.networks.step_network import StepNetwork
from retroprop.storage.container import Tensors
from retroprop.storage.formulas import check_distinct, reference, resolve
from retroprop.storage.modules import filled_from, pack_module, unpack_module


def pack_net(net: nn.Module, tensors: Tensors, prefix: str = "") -> dict[str, Any]:
    """The net's header. Its weights go into `tensors`, under the names of an MLP's `state_dict`."""
    if isinstance(net, Ensemble):
        tensors[f"{prefix}shares"] = net.shares
        check_distinct(f for member in net.modules() for f in getattr(member, "activations", ()))
        return {"members": [pack_net(member, tensors, f"{prefix}members.{k}.") for k, member in enumerate(net.members)]}
    network = inspect(net)
    if network.obstacle:
        return pack_module(net, tensors, prefix)
    architecture = network.plain_architecture
    check_distinct(layer.activation for layer in architecture.layers)
    for k, (weight, bias, _) in enumerate(architecture.with_weights(network.read())):
        tensors[f"{prefix}layers.{k}.weight"] = weight
        tensors |= {} if bias is None else {f"{prefix}layers.{k}.bias": bias}
    layers = [
        {"activation": reference(layer.activation), "trains": [layer.trains_weight, layer.trains_bias]}
        for layer in architecture.layers
    ]
    return {"layers": layers, "seed": getattr(net, "seed", None), "step_network": isinstance(net, StepNetwork)}


def unpack_net(
    header: dict[str, Any], tensors: Tensors, own: Sequence[Any], prefix: str = "", module: nn.Module | None = None
) -> nn.Module:
    """With a `module`, the weights go into it. An ensemble of a user's modules takes one, and copies it."""
    if "module" in header:
        return unpack_module(header, tensors, module, prefix)
    if module is not None and "members" not in header:
        return filled_from(unpack_net(header, tensors, own, prefix), module)
    if "members" in header:
        members = [
            unpack_net(part, tensors, own, f"{prefix}members.{k}.", None if module is None else copy_of(module))
            for k, part in enumerate(header["members"])
        ]
        return Ensemble(members, tensors[f"{prefix}shares"].tolist())
    layers: list[Layer] = []
    parameters = []
    for k, stored in enumerate(header["layers"]):
        weight, bias = tensors[f"{prefix}layers.{k}.weight"], tensors.get(f"{prefix}layers.{k}.bias")
        outputs, inputs = weight.shape
        if (layers and layers[-1].outputs != inputs) or (bias is not None and bias.shape != (outputs,)):
            raise ValueError(f"the shapes of layer {k} do not fit")
        layers.append(Layer(inputs, outputs, resolve(stored["activation"], own), bias is not None, *stored["trains"]))
        parameters += [weight] if bias is None else [weight, bias]
    if header["step_network"]:
        return StepNetwork(list(zip(parameters[::2], (-u for u in parameters[1::2]), strict=True)), dtype=weight.dtype)
    return build(Architecture(tuple(layers)), torch.cat([part.flatten() for part in parameters]), header["seed"])
