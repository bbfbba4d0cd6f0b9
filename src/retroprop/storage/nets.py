"""Nets and ensembles, to and from a header and tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from retroprop.networks.architecture import Architecture, Layer
from retroprop.networks.building import build
from retroprop.networks.ensemble import Ensemble
from retroprop.networks.inspection import inspect
from retroprop.networks.step_network import StepNetwork
from retroprop.storage.container import Tensors
from retroprop.storage.formulas import check_distinct, reference, resolve


def pack_net(net: nn.Module, tensors: Tensors, prefix: str = "") -> dict[str, Any]:
    """The net's header. Its weights go into `tensors`, under the names of an MLP's `state_dict`."""
    if isinstance(net, Ensemble):
        tensors[f"{prefix}shares"] = net.shares
        check_distinct(f for member in net.modules() for f in getattr(member, "activations", ()))
        return {"members": [pack_net(member, tensors, f"{prefix}members.{k}.") for k, member in enumerate(net.members)]}
    network = inspect(net)
    if network.special:
        raise ValueError(f"a saved file holds no code, so it cannot hold {network.special}")
    architecture = network.architecture
    check_distinct(layer.activation for layer in architecture.layers)
    for k, (weight, bias, _) in enumerate(architecture.with_weights(network.read())):
        tensors[f"{prefix}layers.{k}.weight"] = weight
        tensors |= {} if bias is None else {f"{prefix}layers.{k}.bias": bias}
    layers = [
        {"activation": reference(layer.activation), "trains": [layer.trains_weight, layer.trains_bias]}
        for layer in architecture.layers
    ]
    return {"layers": layers, "seed": getattr(net, "seed", None), "step_network": isinstance(net, StepNetwork)}


def unpack_net(header: dict[str, Any], tensors: Tensors, own: Sequence[Any], prefix: str = "") -> nn.Module:
    if "members" in header:
        members = [unpack_net(part, tensors, own, f"{prefix}members.{k}.") for k, part in enumerate(header["members"])]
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
