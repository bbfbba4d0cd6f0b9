"""Writing a file so that a kill in the middle leaves the old one whole."""

import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: str | Path, content: bytes) -> None:
    path = Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(path)!r}: its folder does not exist")
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {str(path)!r}: it is not a plain file")
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
