"""`gradients`, `row_gradients` and `jacobian`. None of them changes the net or its `.grad`.

They start in eager torch, and are compiled for a small net on a CPU once a loop keeps calling them.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from retroprop.api.compiled_calls import Answer, Call, CompiledFunction, Noise
from retroprop.backprop import ways
from retroprop.backprop.rows import JACOBIANS, ROW_GRADIENTS
from retroprop.formulas.losses import SQUARED, Loss, Objective
from retroprop.networks.architecture import unflatten
from retroprop.networks.inspection import Network, inspect
from retroprop.networks.preserving import preserved
from retroprop.training import step
from retroprop.training.config import check_method, find_loss
from retroprop.training.data import checked_examples, checked_inputs, checked_row_weights
from retroprop.training.engines.compiled.direct import CompiledGradient, CompiledRows, DirectKernel
from retroprop.training.module_data import checked_module_examples, checked_module_inputs, rows_interact
from retroprop.training.problem import Examples, Problem, scaled_row_weights

_PICKED = Objective(lambda a, pick: (a.reshape(len(pick), -1) * pick).sum())
_PICKED_TERMS = Loss(lambda a, pick: a * pick, lambda a, pick: pick)


def checked_problem(
    net: nn.Module, x: Any, y: Any, loss: Any, row_weights: Any = None
) -> tuple[Network, Any, Examples, Tensor | None]:
    network = inspect(net)
    found = find_loss(network.architecture, loss)
    if network.architecture and isinstance(found, Loss):
        examples = checked_examples(network.architecture, found, x, y, network.like)
    else:
        examples = checked_module_examples(network, found, x, y)
    weights = checked_row_weights(row_weights, len(examples.x))
    if weights is not None and isinstance(found, Objective):
        raise ValueError("with a loss function of your own, put the row weights into that function")
    return network, found, examples, None if weights is None else scaled_row_weights(weights, network.like.detach())[0]


def gradients(
    net: nn.Module, x: Any, y: Any, *, method: str = "delta", loss: Any = None, row_weights: Any = None
) -> dict[str, Tensor]:
    """The gradient of the rows' mean loss, for each parameter that is not frozen, by name.

    >>> import retroprop as rp
    >>> rp.gradients(rp.MLP([1, 1], init="zeros"), [[2.0]], [[1.0]])
    {'layers.0.weight': tensor([[-0.2500]]), 'layers.0.bias': tensor([-0.1250])}
    """
    check_method(method)
    if row_weights is None:
        return _gradients(net, x, y, loss, method)
    with torch.inference_mode(False):
        network, found, examples, weights = checked_problem(net, x, y, loss, row_weights)
        return ways.gradient(network, found, *examples, weights, method)


def row_gradients(net: nn.Module, x: Any, y: Any, *, method: str = "delta", loss: Any = None) -> dict[str, Tensor]:
    """Each row's own gradient: [rows, *the parameter's shape], by name. Their mean is `gradients`."""
    check_method(method)
    return _row_gradients(net, x, y, loss, method)


def jacobian(net: nn.Module, x: Any, *, method: str = "delta") -> dict[str, Tensor]:
    """∂output/∂parameter for each row: [rows, outputs, *the parameter's shape], by name."""
    check_method(method)
    return _jacobian(net, x, x, None, method)


class Derivative(CompiledFunction):
    """A few calls do not repay compiling. A net's later calls differ from its first ones by rounding at most."""

    eager_passes = 64

    def checked(self, net: nn.Module, x: Any, y: Any, loss: Any, method: str) -> Call:
        return Call(*checked_problem(net, x, y, loss)[:3], method)


class _Gradients(Derivative):
    def in_eager_torch(self, call: Call, noise: Noise) -> dict[str, Tensor]:
        return ways.gradient(call.network, call.loss, *call.examples, None, call.method)

    def compiled(self, call: Call, problem: Problem) -> tuple[DirectKernel, Answer]:
        kernel, slots = CompiledGradient(problem), _slots(call.network)

        def answer(results: list[Tensor], weights: Sequence[Tensor]) -> dict[str, Tensor]:
            found = dict(zip(kernel.moved, results, strict=False))
            return {name: found[k] if k in found else torch.zeros_like(weights[k]) for name, k in slots.items()}

        return kernel, answer


class _RowGradients(Derivative):
    name = "row_gradients"

    def checked(self, net: nn.Module, x: Any, y: Any, loss: Any, method: str) -> Call:
        return self._with_rows_apart(super().checked(net, x, y, loss, method))

    def _with_rows_apart(self, call: Call) -> Call:
        if not call.by_layers and rows_interact(call.network, call.examples.x):
            raise ValueError(
                f"{self.name} needs rows that do not affect each other, as they do under batch norm in training mode"
            )
        return call

    def passes(self, call: Call) -> int:
        return 1 if call.by_layers else call.examples.rows

    def is_small(self, problem: Problem) -> bool:
        return bool(problem.module) or super().is_small(problem)

    def in_eager_torch(self, call: Call, noise: Noise) -> dict[str, Tensor]:
        network, loss, (x, y), method = call
        if call.by_layers:
            return network.named(ROW_GRADIENTS[method](network.layers(), loss, x, y))
        rows = zip(x.split(1), y.split(1), strict=True)
        return _stacked([ways.gradient(network, loss, *row, None, method) for row in rows])

    def compiled(self, call: Call, problem: Problem) -> tuple[DirectKernel, Answer]:
        return self._row_by_row(call.network, problem)

    def _row_by_row(self, network: Network, problem: Problem, *outputs: int) -> tuple[DirectKernel, Answer]:
        def of_one_row(parameters: list[Tensor], x: Tensor, y: Tensor) -> list[Tensor]:
            found = step.gradient(problem, parameters, x, y, None, simple=True)
            return list(compress(unflatten(found.flat, problem.shapes), problem.trainable))

        shapes = {name: (problem.rows, *outputs, *problem.shapes[slot]) for name, slot in _slots(network).items()}
        kernel = CompiledRows(problem, of_one_row, self.name, list(shapes.values()), by_output=bool(outputs))
        return kernel, lambda results, _: dict(zip(shapes, results, strict=True))


class _Jacobian(_RowGradients):
    """An output's slopes are the gradient of a loss that picks that output. It has no targets, so x stands in."""

    name = "jacobian"

    def checked(self, net: nn.Module, x: Any, y: Any, loss: Any, method: str) -> Call:
        network = inspect(net)
        find_loss(network.architecture, SQUARED)  # refuses a step, which has no slope
        if network.obstacle:
            x = checked_module_inputs(network, x)
        else:
            x = checked_inputs(network.plain_architecture, x, network.like)
        return self._with_rows_apart(Call(network, SQUARED, Examples(x, x), method))

    def passes(self, call: Call) -> int:
        return 1 if call.by_layers else call.examples.rows * _outputs(call)

    def in_eager_torch(self, call: Call, noise: Noise) -> dict[str, Tensor]:
        network, _, (x, _), method = call
        if call.by_layers:
            return network.named(JACOBIANS[method](network.layers(), x)[1])
        picks = torch.eye(_outputs(call), dtype=network.dtype, device=network.device).split(1)
        return _stacked(
            [_stacked([ways.gradient(network, _PICKED, row, p, None, method) for p in picks]) for row in x.split(1)]
        )

    def compiled(self, call: Call, problem: Problem) -> tuple[DirectKernel, Answer]:
        outputs, loss = _outputs(call), _PICKED_TERMS if call.by_layers else _PICKED
        examples = call.examples._replace(y=call.network.like.new_ones(()).expand(problem.rows, outputs))
        return self._row_by_row(call.network, call._replace(loss=loss, examples=examples).problem(), outputs)


_gradients, _row_gradients, _jacobian = _Gradients(), _RowGradients(), _Jacobian()


def _slots(network: Network) -> dict[str, int]:
    """Each trainable parameter's number, by name."""
    return {name: slot for slot, name in compress(enumerate(network.parameters), network.trainable)}


def _outputs(call: Call) -> int:
    if call.by_layers:
        return call.network.plain_architecture.sizes[-1]
    with preserved(call.network.module), torch.no_grad():
        return call.network.module(call.examples.x[:1]).numel()


def _stacked(gradients: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([own[name] for own in gradients]) for name in gradients[0]}
