"""A safetensors file with one JSON header, and a checksum over all that it holds. Reading it runs no code.

Saved models and a sweep's blocks are both such files.
"""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from retroprop.files import write_atomically

VERSION = 2
_KEY = "retroprop"
Arrays = dict[str, np.ndarray]


def write(path: str | Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Writes atomically. It adds the keys "version" and "checksum" to the header."""
    stored = {name: np.asarray(array, array.dtype.newbyteorder("<"), order="C") for name, array in arrays.items()}
    # The checksum is taken of the header as a reader will see it, with lists for tuples and text for keys.
    plain = json.loads(json.dumps({**header, "version": VERSION}, default=_plain_number))
    plain["checksum"] = _checksum(plain, stored)
    write_atomically(path, safetensors.numpy.save(stored, {_KEY: json.dumps(plain)}))


def read(path: str | Path) -> tuple[dict[str, Any], Arrays]:
    """The header and the arrays. A cut, damaged, foreign or newer file is a ValueError that says which."""
    path, name = Path(path).expanduser(), repr(str(path))
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {name}")
    try:
        with safetensors.safe_open(path, "np") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ValueError(f"{name} is a safetensors file, but retroprop did not write it")
            # Copied out, since the arrays might otherwise go on pointing into the file.
            arrays = {key: file.get_tensor(key).copy() for key in file.keys()}  # noqa: SIM118
        header = json.loads(text)
        version = header["version"]
        if version > VERSION:
            raise ValueError(
                f"{name} has format version {version}, newer than this retroprop's {VERSION}; "
                "upgrade retroprop, unless the file is damaged"
            )
        if header["checksum"] != (_version_1_checksum(arrays) if version == 1 else _checksum(header, arrays)):
            raise ValueError(f"{name} is damaged: its contents do not match their checksum")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{name} is cut short, or is not a retroprop file ({error})") from None
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{name} has a damaged header ({error!r})") from None
    return header, arrays


def is_ours(path: Path) -> bool:
    """Whether retroprop wrote this file. Its checksum is not read."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return _KEY in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def _plain_number(value: Any) -> Any:
    if not isinstance(value, np.generic) or value.dtype.kind not in "biuf":
        raise ValueError(f"a saved file holds text and numbers, and cannot hold {value!r}")
    return float(value) if value.dtype.kind == "f" else value.item()


def _checksum(header: dict[str, Any], arrays: Arrays) -> str:
    names = sorted(arrays)
    covered = {key: value for key, value in header.items() if key != "checksum"}
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    digest = hashlib.sha256(json.dumps([covered, layout]).encode())
    for name in names:
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _version_1_checksum(arrays: Arrays) -> int:
    """It covers only the arrays' values."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum
