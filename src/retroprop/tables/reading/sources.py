"""A file's bytes, unpacked if they are compressed."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from retroprop.tables.reading import limits

ZIP_SIGNATURE = b"PK\x03\x04"
_OPENERS: dict[bytes, Callable[..., Any]] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".data", ".dat", ".arff", ".xlsx", ".xls", ".ods", ".parquet"}


def read_bytes(source: str | Path) -> bytes:
    """The content of a file, or of standard input for "-"."""
    try:
        if str(source) == "-":
            return _limited(sys.stdin.buffer, "bytes")
        limits.check_limit(Path(source).stat().st_size, limits.MAX_BYTES, "bytes")
        with Path(source).open("rb") as stream:
            return _limited(stream, "bytes")  # a pipe does not tell its size
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no file {source}.") from None
    except OSError as error:
        raise ValueError(f"Cannot read {source}: {error.strerror}.") from error


def unpacked(content: bytes, part: str | None) -> tuple[bytes, str | None]:
    """The table inside a compressed file, and `part` again unless it has named a file in a zip archive."""
    try:
        for signature, opener in _OPENERS.items():
            if re.match(signature, content):
                content = _limited(opener(io.BytesIO(content)), "bytes when unpacked")
        if content[257:262] == b"ustar" and b"\0" in content[:100]:
            raise ValueError("The file is a tar archive. Unpack it, and give the table inside.")
        if not content.startswith(ZIP_SIGNATURE):
            return content, part
        archive = zipfile.ZipFile(io.BytesIO(content))
        limits.check_limit(sum(file.file_size for file in archive.infolist()), limits.MAX_BYTES, "bytes when unpacked")
        if _WORKBOOK_PARTS & set(archive.namelist()):
            return content, part
        return archive.read(_choose_file(archive.namelist(), part)), None
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"The workbook or compressed file is damaged or locked: {error}") from error


def _limited(stream: Any, what: str) -> bytes:
    content = stream.read(limits.MAX_BYTES + 1)
    limits.check_limit(len(content), limits.MAX_BYTES, what)
    return content


def _choose_file(names: list[str], part: str | None) -> str:
    files = [name for name in names if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")]
    if part:
        chosen = [name for name in files if part in (name, PurePosixPath(name).name)]
    else:
        chosen = [name for name in files if PurePosixPath(name).suffix.lower() in _TABLE_SUFFIXES] or files
    if len(chosen) != 1:
        raise ValueError(f"The zip archive holds the files {files[:20]}. Choose one with --sheet.")
    return chosen[0]
