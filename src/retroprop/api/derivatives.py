"""`gradients`, `row_gradients` and `jacobian`. None of them changes the net or its `.grad`."""

from typing import Any

import torch
from torch import Tensor, nn

from retroprop.backprop import ways
from retroprop.backprop.rows import JACOBIANS, ROW_GRADIENTS
from retroprop.formulas.losses import SQUARED, Loss
from retroprop.networks.inspection import Network, inspect
from retroprop.training.config import check_method, find_loss
from retroprop.training.data import checked_examples, checked_inputs, checked_row_weights
from retroprop.training.problem import Examples, scaled_row_weights


def checked_problem(
    net: nn.Module, x: Any, y: Any, loss: str | Loss | None, row_weights: Any = None, dtype: torch.dtype | None = None
) -> tuple[Network, Loss, Examples, Tensor | None]:
    network = inspect(net)
    found, like = (
        find_loss(network.architecture, loss),
        torch.empty(0, dtype=dtype or network.dtype, device=network.device),
    )
    examples = checked_examples(network.architecture, found, x, y, like)
    weights = checked_row_weights(row_weights, len(examples.x))
    return network, found, examples, None if weights is None else scaled_row_weights(weights, like)[0]


@torch.inference_mode(False)
def gradients(
    net: nn.Module, x: Any, y: Any, *, method: str = "delta", loss: str | Loss | None = None, row_weights: Any = None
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
def row_gradients(
    net: nn.Module, x: Any, y: Any, *, method: str = "delta", loss: str | Loss | None = None
) -> dict[str, Tensor]:
    """Each row's own gradient: [rows, *the parameter's shape], by name. Their mean is `gradients`."""
    check_method(method)
    network, found, examples, _ = checked_problem(net, x, y, loss)
    network.require_plain("row_gradients", remedy="")
    return network.named(ROW_GRADIENTS[method](network.layers(), found, *examples))


@torch.inference_mode(False)
def jacobian(net: nn.Module, x: Any, *, method: str = "delta") -> dict[str, Tensor]:
    """∂output/∂parameter for each row: [rows, outputs, *the parameter's shape], by name."""
    check_method(method)
    network = inspect(net)
    network.require_plain("jacobian", remedy="")
    find_loss(network.architecture, SQUARED)  # refuses a step, which has no slope
    layers = network.layers()
    return network.named(JACOBIANS[method](layers, checked_inputs(network.architecture, x, layers[0].weight))[1])
