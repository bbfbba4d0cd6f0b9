"""The checksummed file, for torch's tensors."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from retroprop import checksummed

Tensors = dict[str, Tensor]


def write(path: str | Path, header: dict[str, Any], tensors: Tensors) -> None:
    checksummed.write(path, header, {name: tensor.numpy(force=True) for name, tensor in tensors.items()})


def read(path: str | Path) -> tuple[dict[str, Any], Tensors]:
    header, arrays = checksummed.read(path)
    return header, {name: torch.from_numpy(array) for name, array in arrays.items()}
