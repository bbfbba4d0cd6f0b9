"""Checks what differs between the replicates of a setting: seeds, starts, row weights and validation masks."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retroprop.api.sweep_shapes import Shape
from retroprop.networks.inputs import as_tensor, check_unmasked
from retroprop.networks.inspection import inspect
from retroprop.training.data import checked_row_weights
from retroprop.training.problem import Data
from retroprop.training.sweeps.grid import Replicates

_CPU = torch.device("cpu")
EACH_ITS_OWN = object()  # as the shuffle seeds: each replicate's follows from its own seed


def replicates_of(
    shapes: list[Shape],
    data: Data,
    shuffle_seeds: Any,
    seeds: Any,
    starts: Any,
    row_weights: Any,
    validation_masks: Any,
) -> Replicates:
    rows = len(data.training.x)
    row_weights = checked_row_weights(row_weights, rows, per_member=True)
    parts = {"starts": _starts(starts, shapes), "row_weights": row_weights}
    parts["validation_masks"] = _masks(validation_masks, data)
    lengths = {name: len(part) for name, part in parts.items() if part is not None}
    lengths |= {} if shuffle_seeds is EACH_ITS_OWN else {"shuffle_seed": len(shuffle_seeds)}
    lengths |= {"tables": len(data.own_training.x)} if data.own_training else {}
    if seeds is None:
        seeds = range(max(lengths.values(), default=1))
    elif isinstance(seeds, Integral):
        raise ValueError(f"seeds is a list or a range, such as range({seeds}) or [{seeds}]")
    elif not hasattr(seeds, "__len__"):
        seeds = list(seeds)
    lengths["seeds"] = len(seeds)
    count = max(lengths.values())
    if not all(length in (1, count) and length for length in lengths.values()):
        raise ValueError(f"a replicate takes one entry from each of these, so they need one length above 0: {lengths}")
    held_out = parts["validation_masks"]
    if held_out is not None:
        weights = torch.ones(1, rows, device=_CPU) if row_weights is None else row_weights
        if not ((weights * held_out).any(1) & (weights * ~held_out).any(1)).all():
            raise ValueError("each validation mask must leave some weight on both sides, to train and to validate")
    return Replicates(count, seeds, shuffle_seeds, *parts.values())


def _starts(starts: Any, shapes: list[Shape]) -> Tensor | None:
    if starts is None:
        return None
    if isinstance(starts, nn.Module):
        starts = [starts]
    if isinstance(starts, list | tuple) and starts and isinstance(starts[0], nn.Module):
        networks = [inspect(net) for net in starts]
        for network in networks if not shapes[0].network else ():
            network.require_plain("starts=", remedy="; give the weights themselves")
        starts = [network.read().cpu().numpy() for network in networks]
    keeps_dtype = str(getattr(starts, "dtype", "")).endswith("float32")  # a million starts need no wider copy
    starts = torch.atleast_2d(
        as_tensor(starts, torch.float32 if keeps_dtype else torch.float64, _CPU, "starts").detach()
    )
    for shape in shapes:
        if starts.shape[1:] != (shape.weight_count,):
            wanted = f"a {shape.labels[0]} net needs (replicates, {shape.weight_count})"
            raise ValueError(f"starts has shape {tuple(starts.shape)}, but {wanted}")
    if not starts.isfinite().all():
        raise ValueError("starts holds NaN or infinity")
    return starts


def _masks(masks: Any, data: Data) -> Tensor | None:
    if masks is None:
        return None
    if data.validation:
        raise ValueError("give validation= or validation_masks=, not both")
    masks, rows = (torch.atleast_2d(as_tensor(masks, torch.float32, _CPU, "validation_masks")), len(data.training.x))
    if masks.shape[1:] != (rows,) or not ((masks == 0) | (masks == 1)).all():
        raise ValueError(
            f"validation_masks must be True or False, in shape (replicates, {rows}), not {tuple(masks.shape)}"
        )
    return masks == 1


def with_seed_arrays(replicates: Replicates, own_tables: bool) -> Replicates:
    """By default a replicate's order of rows follows from its seed, and from its number too if seeds repeat."""
    seeds = seed_array(replicates.seeds, "seeds")
    is_range = isinstance(replicates.seeds, range)
    repeats = len(seeds) < replicates.size or not (is_range or len(np.unique(seeds)) == len(seeds))
    if replicates.shuffle_seeds is not EACH_ITS_OWN:
        shuffle_seeds = seed_array(replicates.shuffle_seeds, "shuffle_seed")
        repeats = repeats and np.unique(np.broadcast_arrays(seeds, shuffle_seeds), axis=1).shape[1] < replicates.size
    else:
        shuffle_seeds = seeds ^ np.arange(replicates.size) << 32 if repeats else seeds
    if repeats and not own_tables and all(part is None or len(part) == 1 for part in replicates[3:]):
        raise ValueError("seeds repeats a seed, and the same net must not count twice; shuffle_seed takes a list too")
    return replicates._replace(seeds=seeds, shuffle_seeds=shuffle_seeds)


def seed_array(seeds: Any, name: str) -> np.ndarray:
    check_unmasked(seeds, name)
    array = np.arange(seeds.start, seeds.stop, seeds.step) if isinstance(seeds, range) else np.asarray(seeds)
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**63:
        raise ValueError(f"{name} must be whole numbers from 0 to 2**63 - 1")
    return array.astype(np.int64, copy=False)
