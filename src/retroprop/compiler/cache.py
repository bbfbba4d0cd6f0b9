"""Keeps compiled code in the user's cache folder. An entry that is not exactly as it was written is no entry."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from retroprop.files import write_atomically

MOST_BYTES = 2**27
_SUFFIX = ".kernel"


def cache_folder() -> Path:
    return Path(os.environ.get("RETROPROP_CACHE_DIR") or platformdirs.user_cache_dir("retroprop"))


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    path, size = cache_folder() / f"{key}{_SUFFIX}", hashlib.sha256().digest_size
    try:
        content = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # the entries that went unused for longest are the first to go
    return content[size:] if content[:size] == _seal(key, content[size:]) else None


def write(key: str, code: bytes) -> None:
    with suppress(OSError, ValueError):  # without a cache, the next process compiles again
        (folder := cache_folder()).mkdir(parents=True, exist_ok=True)
        write_atomically(folder / f"{key}{_SUFFIX}", _seal(key, code) + code)
        entries = sorted(((path.stat(), path) for path in folder.glob(f"*{_SUFFIX}")), key=lambda e: -e[0].st_mtime)
        total = 0
        for facts, path in entries:
            if (total := total + facts.st_size) > MOST_BYTES:
                path.unlink(missing_ok=True)
