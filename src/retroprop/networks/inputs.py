"""Turns what users pass into tensors."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

FLOAT_TYPES = (torch.float32, torch.float64)


def checked_dtype(dtype: torch.dtype | None) -> torch.dtype:
    dtype = dtype or torch.get_default_dtype()
    if dtype not in FLOAT_TYPES:
        raise ValueError(f"nets are torch.float32 or torch.float64, not {dtype!r}")
    return dtype


def checked_device(device: torch.device | str | None) -> torch.device:
    try:
        chosen = torch.device(device) if device is not None else torch.get_default_device()
    except RuntimeError:
        raise ValueError(f"unknown device {device!r}: use 'cpu', 'cuda', 'cuda:N' or 'mps'") from None
    if chosen.type not in ("cpu", "meta"):
        backend = getattr(torch, chosen.type, None)
        present = backend.device_count() if hasattr(backend, "device_count") else 0  # type: ignore[union-attr]
        if (chosen.index or 0) >= present:
            raise ValueError(
                f"device {str(chosen)!r} is not available: torch {torch.__version__} finds "
                f"{present} {chosen.type} GPUs here; use device='cpu'"
            )
    return chosen


def as_tensor(values: Any, dtype: torch.dtype, device: torch.device, name: str) -> Tensor:
    """A tensor, array, frame or list in this dtype, on this device."""
    if not isinstance(values, Tensor):
        check_unmasked(values, name)
        try:
            array = np.asarray(values)
            if array.dtype.kind in "cmM":
                raise TypeError(f"it holds {array.dtype}")
            # torch shares memory only with arrays that are writable and laid out forward.
            array = np.require(array, np.float32 if dtype == torch.float32 else np.float64, ["C", "W", "A"])
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be real numbers, in rows of one length: {error}") from None
        # numpy ignores the stride of an axis of length 1 when it calls an array contiguous, and torch does not.
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            array = array.copy()
        values = torch.from_numpy(array)
    if values.is_mps and dtype == torch.float64:  # moving and widening in one call gives zeros in some releases
        values = values.cpu()
    return values.to(device, dtype)


def as_default(device: torch.device | str) -> AbstractContextManager:
    """Makes it torch's default device for a while. That slows every call, so it is done only if it changes anything."""
    return nullcontext() if torch.device(device) == torch.get_default_device() else torch.device(device)


def float64_device(device: torch.device) -> torch.device:
    """Where work in float64 is done for this device. Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(float64_device(tensor.device)).double()


def check_unmasked(values: Any, name: str) -> None:
    if (mask := masked_cells(values)) is not None:
        place = zip(("row", "column"), np.argwhere(mask)[0], strict=False)
        where = ", ".join(f"{axis} {index}" for axis, index in place) or "its only entry"
        raise ValueError(f"{name} has a masked (missing) value at {where}; fill it in, or leave its row out")


def masked_cells(values: Any) -> np.ndarray | None:
    """Which cells of a masked array, or of a list of masked rows, are masked; None if none is.

    `np.asarray` drops the mask, and so brings out the values that it hides.
    """
    if isinstance(values, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in values):
        if len(set(map(np.shape, values))) > 1:  # rows of different lengths have their own error
            return None
        mask = np.array([np.ma.getmaskarray(row) for row in values])
    elif isinstance(values, np.ma.MaskedArray):
        mask = np.asarray(np.ma.getmask(values))
    else:
        return None
    return mask if mask.dtype == bool and mask.any() else None
