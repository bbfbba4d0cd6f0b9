"""Turns what users pass into tensors."""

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
        raise ValueError(f"unknown device {device!r}: use 'cpu', 'cuda' or 'cuda:N'") from None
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
        try:
            array = np.asarray(values)
            if array.dtype.kind in "cmM":
                raise TypeError(f"it holds {array.dtype}")
            # torch shares memory only with arrays that are writable and laid out forward.
            array = np.require(array, np.float32 if dtype == torch.float32 else np.float64, ["C", "W", "A"])
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be real numbers, in rows of one length: {error}") from None
        values = torch.from_numpy(array)
    return values.to(device, dtype)
