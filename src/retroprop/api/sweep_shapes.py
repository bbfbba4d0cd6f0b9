"""The nets of a sweep: layer sizes, a module that stands for its shape, or a function that builds a module."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from retroprop.api.sweep_axes import check_distinct, values_of
from retroprop.formulas.catalogue import name_of
from retroprop.formulas.losses import Loss, Objective
from retroprop.networks.architecture import Architecture, sizes_text
from retroprop.networks.building import build
from retroprop.networks.initialisation import starting_weights
from retroprop.networks.inspection import Network, inspect
from retroprop.training.config import Config
from retroprop.training.data import reachable_examples
from retroprop.training.module_data import checker_for, rows_interact
from retroprop.training.problem import Data, Problem, Search
from retroprop.training.sweeps.building import Factory
from retroprop.training.sweeps.grid import Origin


class Shape(NamedTuple):
    architecture: Architecture | None
    origin: Origin = Origin()
    network: Network | None = None  # one that the factory has built
    alike: bool = True  # whether the factory's modules differ only in their weights

    @property
    def labels(self) -> tuple[str, str]:
        """For the table's columns of layers and activations."""
        if not self.architecture:
            assert self.origin.factory and self.network
            return name_of(self.origin.factory.build, type(self.network.module).__name__), "-"
        layers = self.architecture.layers
        names = [layer.activation.name for layer in layers[:-1] or layers]
        return sizes_text(self.architecture.sizes), names[0] if len(set(names)) == 1 else ", ".join(names)

    @property
    def weight_count(self) -> int:
        net = self.network or self.architecture
        assert net
        return sum(math.prod(shape) for shape in net.shapes)

    def module(self, like: Tensor) -> Network:
        if self.network:
            return self.network
        assert self.architecture
        return inspect(
            build(self.architecture, starting_weights(self.architecture, np.zeros(1), "scaled")[0].to(like), 0)
        )

    def checker(self, loss: Loss | Objective, like: Tensor) -> Callable:
        if self.architecture and isinstance(loss, Loss):
            return partial(reachable_examples, self.architecture, loss, like)
        return checker_for(self.module(like), loss)

    def with_starts(self, seeds: np.ndarray) -> "Shape":
        assert self.origin.factory and self.network
        first = inspect(self.origin.factory(int(seeds[0])))
        starts, alike = self.origin.factory.starts(seeds, first)
        return self._replace(origin=self.origin._replace(starts=starts), network=first, alike=alike)


def net_shapes(nets: Any, activation: Any, output: Any, bias: Any, dtype: Any, device: Any) -> list[Shape]:
    """Every combination of the nets and the activations."""
    shapes = []
    for net in listed_nets(nets):
        if not callable(net):
            activations = values_of(activation or "sigmoid", "activation")
            shapes += [Shape(Architecture.of(net, hidden, output, bias)) for hidden in activations]
        elif activation or output or bias is not True:
            raise ValueError("a module brings its own activations and biases; give layer sizes to choose them")
        else:
            shapes.append(_of_module(net) if isinstance(net, nn.Module) else _of_factory(Factory(net, dtype, device)))
    keys = [
        (a, factory, None if frozen is None else frozen.numpy().tobytes()) for a, (frozen, factory, *_), *_ in shapes
    ]
    check_distinct(keys, "the list of nets and activations")
    return shapes


def listed_nets(nets: Any) -> list:
    """One net or several, as a list. A net is a list of layer sizes, a module, or a function."""
    if isinstance(nets, np.ndarray | Tensor):
        nets = nets.tolist()
    several = isinstance(nets, list | tuple) and any(callable(net) or np.ndim(net) for net in nets)
    return list(nets) if several else [nets]


def _of_module(module: nn.Module) -> Shape:
    """It gives its shape and its frozen weights."""
    network = inspect(module)
    network.require_plain(
        "a sweep of one module's shape", remedy="; pass a function that builds the module, such as its class"
    )
    network.require_trainable()
    if all(network.trainable):
        return Shape(network.architecture)
    trains = torch.from_numpy(np.repeat(network.trainable, [math.prod(shape) for shape in network.shapes]))
    return Shape(network.architecture, Origin(frozen=network.read().cpu().double().masked_fill(trains, math.nan)))


def _of_factory(factory: Factory) -> Shape:
    network = factory.first()
    return Shape(network.architecture, Origin(factory=factory), network)


def problem_of(shape: Shape, config: Config, data: Data, like: Tensor) -> Problem:
    by_layers = shape.architecture and shape.alike and not (shape.network and shape.network.obstacle)
    module = None if by_layers and isinstance(config.loss, Loss) else shape.module(like)
    if is_search := isinstance(config.rule, Search):
        (module or shape.module(like)).require_plain(f"optimizer={config.optimizer.name!r}")
    if module and data.held_out is not None and rows_interact(module, data.training.x):
        raise ValueError(
            "this module's rows affect each other, so validation_masks cannot hold any out; use validation="
        )
    # Python draws a member's rows, and a perceptron's near ties are settled, for one net at a time.
    reads_own_rows = data.stream and not (data.stream.is_drawn or data.stream.is_shared)
    alone = is_search or reads_own_rows or (data.own_training and shape.architecture and shape.architecture.step)
    names = tuple(shape.network.parameters) if shape.network else ()
    return Problem.of(
        shape.architecture, config, data, population=shape.alike and not alone, module=module, names=names
    )
