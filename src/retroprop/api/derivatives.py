"""`gradients`, `row_gradients` and `jacobian`. None of them changes the net or its `.grad`."""

from typing import Any

import torch
from torch import Tensor, nn

from retroprop.backprop import ways
from retroprop.backprop.rows import JACOBIANS, ROW_GRADIENTS
from retroprop.formulas.losses import SQUARED, Loss, Objective
from retroprop.networks.inspection import Network, inspect
from retroprop.networks.preserving import preserved
from retroprop.training.config import check_method, find_loss
from retroprop.training.data import checked_examples, checked_inputs, checked_row_weights
from retroprop.training.module_data import checked_module_examples, checked_module_inputs, rows_interact
from retroprop.training.problem import Examples, scaled_row_weights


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


@torch.inference_mode(False)
def gradients(
    net: nn.Module, x: Any, y: Any, *, method: str = "delta", loss: Any = None, row_weights: Any = None
) -> dict[str, Tensor]:
    """The gradient of the rows' mean loss, for each parameter that is not frozen, by name.

    >>> import retroprop as rp
    >>> rp.gradients(rp.MLP([1, 1], init="zeros"), [[2.0]], [[1.0]])
    {'layers.0.weight': tensor([[-0.2500]]), 'layers.0.bias': tensor([-0.1250])}
    """
    check_method(method)
    network, found, examples, weights = checked_problem(net, x, y, loss, row_weights)
    return ways.gradient(network, found, *examples, weights, method)


@torch.inference_mode(False)
def row_gradients(net: nn.Module, x: Any, y: Any, *, method: str = "delta", loss: Any = None) -> dict[str, Tensor]:
    """Each row's own gradient: [rows, *the parameter's shape], by name. Their mean is `gradients`."""
    check_method(method)
    network, found, examples, _ = checked_problem(net, x, y, loss)
    if network.obstacle or isinstance(found, Objective):
        _require_rows_apart(network, examples.x, "row_gradients")
        rows = zip(examples.x.split(1), examples.y.split(1), strict=True)
        return _stacked([ways.gradient(network, found, *row, None, method) for row in rows])
    return network.named(ROW_GRADIENTS[method](network.layers(), found, *examples))


@torch.inference_mode(False)
def jacobian(net: nn.Module, x: Any, *, method: str = "delta") -> dict[str, Tensor]:
    """∂output/∂parameter for each row: [rows, outputs, *the parameter's shape], by name."""
    check_method(method)
    network = inspect(net)
    find_loss(network.architecture, SQUARED)  # refuses a step, which has no slope
    if network.obstacle:
        return _jacobian_of_module(network, checked_module_inputs(network, x), method)
    layers = network.layers()
    return network.named(JACOBIANS[method](layers, checked_inputs(network.plain_architecture, x, layers[0].weight))[1])


def _jacobian_of_module(network: Network, x: Tensor, method: str) -> dict[str, Tensor]:
    _require_rows_apart(network, x, "jacobian")
    with preserved(network.module), torch.no_grad():
        outputs = network.module(x[:1]).numel()
    picks, picked = (
        torch.eye(outputs).to(network.like).split(1),
        Objective(lambda a, pick: (a.reshape(1, -1) * pick).sum()),
    )
    return _stacked(
        [_stacked([ways.gradient(network, picked, row, pick, None, method) for pick in picks]) for row in x.split(1)]
    )


def _require_rows_apart(network: Network, x: Tensor, who: str) -> None:
    if rows_interact(network, x):
        raise ValueError(
            f"{who} needs rows that do not affect each other, as they do under batch norm in training mode"
        )


def _stacked(gradients: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([own[name] for own in gradients]) for name in gradients[0]}
