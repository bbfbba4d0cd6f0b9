"""A file's bytes: reading them, unpacking them, and turning them into text."""

import bz2
import gzip
import io
import lzma
import re
import sys
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import chardet

from retroprop.tables.reading import limits

ZIP_SIGNATURE = b"PK\x03\x04"
_OPENERS: dict[bytes, Callable[..., Any]] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".data", ".dat", ".arff", ".xlsx", ".xls", ".ods", ".parquet"}
# One code page only: given a choice, detectors take the few accents of a Western table for Czech or Russian.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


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


def detect_encoding(content: bytes, earlier: str | None) -> str:
    """`earlier` is the encoding that was given for the training table. It is for text that is not Unicode."""
    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding and encoding.lower().startswith(("utf", "ascii")):
        return encoding
    if earlier:
        return earlier
    if encoding is None:
        raise ValueError("The file is not CSV, ARFF, a workbook or Parquet. If it is text, give its --encoding.")
    warnings.warn(f"The file is read as {encoding}. If letters look wrong, give --encoding.", stacklevel=2)
    return encoding


def decoded(content: bytes, encoding: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read().lstrip("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"Cannot read the file as {encoding} ({error}). Check --encoding.") from error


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
