"""Checks the rows for a module that runs its own forward, by trying a few of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.formulas.losses import Loss, Objective
from retroprop.networks.inspection import Network
from retroprop.networks.preserving import in_eval_mode, preserved
from retroprop.training.data import check_finite, check_target_bounds, check_terms, numbers, one_hot, reachable_examples
from retroprop.training.problem import Examples


def checked_module_examples(network: Network, loss: Loss | Objective, x: Any, y: Any, prefix: str = "") -> Examples:
    """Whole numbers stay whole where the module or the loss needs them so."""
    x_name, y_name, like = f"{prefix}x", f"{prefix}y", network.like
    x, y = _rows(x, like, x_name), _rows(y, like, y_name)
    if len(x) != len(y):
        raise ValueError(f"{x_name} has {len(x)} rows and {y_name} has {len(y)}: their shapes must match")
    tried = _telling_rows(x, y)
    with preserved(network.module), in_eval_mode(network.module), torch.no_grad():
        x, a = _first_that_runs(
            _forms_of_inputs(x, like), lambda x: network.module(x[tried]), f"the module fails on {x_name}"
        )
        if isinstance(loss, Loss) or loss.compares_entries:
            y = _like_the_outputs(loss, y, a, len(tried), y_name)
        if isinstance(loss, Objective):
            forms = [y] if y.is_floating_point() else [y.to(like.dtype), y.long()]
            y, value = _first_that_runs(
                forms, lambda y: loss.function(a, y[tried]), f"the loss {loss.name!r} fails on {y_name}"
            )
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise ValueError(f"the loss {loss.name!r} must return a tensor of one number, the mean over the rows")
    return Examples(x.contiguous(), y.contiguous())


def checked_module_inputs(network: Network, x: Any) -> Tensor:
    x = _rows(x, network.like, "x")
    with preserved(network.module), in_eval_mode(network.module), torch.no_grad():
        return _first_that_runs(
            _forms_of_inputs(x, network.like), lambda x: network.module(x[:3]), "the module fails on x"
        )[0]


def rows_interact(network: Network, x: Tensor) -> bool:
    """Whether a row's output depends on the rest of its batch, as under batch norm."""
    others = x[torch.arange(1, 4, device=x.device) % len(x)]
    outputs = []
    for batch in (torch.cat([x[:1], others]), torch.cat([x[:1], others[:1], x[:1], x[:1]])):
        with preserved(network.module), torch.no_grad():
            outputs.append(network.module(batch)[0])
    return not torch.allclose(outputs[0], outputs[1], equal_nan=True)


def _rows(values: Any, like: Tensor, name: str) -> Tensor:
    kind = values.dtype if isinstance(values, Tensor) else _numpy_kind(values)
    if is_whole := kind is not None and not (kind.is_floating_point or kind.is_complex):
        tensor = numbers(values, torch.empty(0, dtype=torch.float64, device="cpu"), name).to(like.device, kind)
    else:
        tensor = numbers(values, like, name)
    if not tensor.ndim or not tensor.numel():
        raise ValueError(f"{name} is empty: it has shape {tuple(tensor.shape)}, and needs at least one row")
    if not is_whole:
        check_finite(tensor, name)
    return tensor


def _numpy_kind(values: Any) -> torch.dtype | None:
    try:
        return {"i": torch.int64, "u": torch.int64, "b": torch.bool}.get(np.asarray(values).dtype.kind)
    except ValueError:  # ragged rows, which `numbers` names
        return None


def _forms_of_inputs(x: Tensor, like: Tensor) -> list[Tensor]:
    real = x.to(like.dtype)
    return [x] * (not x.is_floating_point()) + [real[:, None]] * (x.ndim == 1) + [real]


def _telling_rows(x: Tensor, y: Tensor) -> Tensor:
    """The first few, and those with a column's least or greatest whole number: compiled code checks no index."""
    rows = [torch.arange(min(3, len(x)), device=x.device)]
    for table in (x, y):
        if not table.is_floating_point() and table.dtype != torch.uint8:
            columns = table.reshape(len(table), -1).long()
            rows += [columns.argmin(0), columns.argmax(0)]
    return torch.cat(rows).unique()


def _first_that_runs(forms: list[Tensor], function: Callable[[Tensor], Any], failure: str) -> tuple[Tensor, Any]:
    errors = []
    for form in forms:
        try:
            return form, function(form)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            errors.append(error)
    cause = next((error for error in errors if isinstance(error, IndexError)), errors[-1])
    raise ValueError(f"{failure}, of shape {tuple(forms[-1].shape)}: {cause}") from cause


def _like_the_outputs(loss: Loss | Objective, y: Tensor, a: Any, rows: int, name: str) -> Tensor:
    """Nothing is ever broadcast."""
    if not isinstance(a, Tensor) or a.shape[:1] != (rows,):
        found = f"has shape {tuple(a.shape)} for {rows} rows" if isinstance(a, Tensor) else f"is a {type(a).__name__}"
        raise ValueError(
            f"loss={loss.name!r} needs one tensor with an entry for each row, but the module's output {found}"
        )
    y, shape = y.to(a.dtype), (len(y), *a.shape[1:])
    if y.shape == shape[:-1] and loss.paired_with and loss.paired_with.row_wise and shape[-1] > 1:
        y = one_hot(y.flatten(), shape[-1], name).reshape(shape)
    elif (*y.shape, 1) == shape or y.shape == (*shape, 1):
        y = y.reshape(shape)
    if y.shape != shape:
        raise ValueError(f"{name} has shape {tuple(y.shape)}, but the module's outputs need {shape}")
    if isinstance(loss, Loss):
        check_terms(loss, y[:2])
        loss.check_classes(y, name)
        check_target_bounds(y, name, (loss.target_bounds, f"loss={loss.name!r} takes", "code the classes as 0 and 1"))
    return y


def checker_for(network: Network, loss: Loss | Objective) -> Callable[[Any, Any, str], Examples]:
    if network.architecture and isinstance(loss, Loss):
        return partial(reachable_examples, network.architecture, loss, network.like)
    return partial(checked_module_examples, network, loss)
