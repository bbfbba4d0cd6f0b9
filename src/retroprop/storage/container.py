"""The file: safetensors, whose metadata holds one versioned JSON header. Reading it runs no code."""

import json
import zlib
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from retroprop.files import write_atomically

VERSION = 1
_KEY = "retroprop"
Tensors = dict[str, Tensor]


def write(path: str | Path, header: dict[str, Any], tensors: Tensors) -> None:
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    text = json.dumps({"version": VERSION, "checksum": _checksum(tensors), **header})
    write_atomically(path, safetensors.torch.save(tensors, {_KEY: text}))


def read(path: str | Path) -> tuple[dict[str, Any], Tensors]:
    path, name = Path(path).expanduser(), repr(str(path))
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {name}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ValueError(f"{name} is a safetensors file, but retroprop did not write it")
            # Copied out, since the tensors would otherwise go on pointing into the file.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        header = json.loads(text)
        version = header["version"]
        if version > VERSION:
            raise ValueError(f"{name} has format version {version}, newer than this retroprop's {VERSION}; upgrade it")
        if header["checksum"] != _checksum(tensors):
            raise ValueError(f"{name} is damaged: its weights do not match their checksum")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{name} is cut short, or is not a retroprop file ({error})") from None
    except (json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{name} has a damaged header ({error!r})") from None
    return header, tensors


def is_ours(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np") as file:
            return _KEY in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def _checksum(tensors: Tensors) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().tobytes(), checksum)
    return checksum
