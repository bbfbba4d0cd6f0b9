"""Writing a file so that no work is lost, and naming it in a command."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
from pathlib import Path


def write_atomically(path: str | Path, content: bytes) -> None:
    """A kill in the middle leaves the old file whole."""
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
        _replace(path, draft)
    finally:
        draft.unlink(missing_ok=True)


def _replace(path: Path, draft: Path) -> None:
    try:
        draft.replace(path)
    except PermissionError as error:  # Windows replaces no file that a program holds open
        kept = draft.rename(path.with_stem(f"{path.stem}-{secrets.token_hex(4)}"))
        raise PermissionError(
            f"cannot replace {path}: another program, such as Excel, may have it open, or it is read-only. "
            f"The new content is in {kept}"
        ) from error


def for_shell(path: str | Path) -> str:
    """The path as one word of a command. Windows' cmd takes single quotes for part of the name."""
    return subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))
