"""The options that several commands take, and their parsers."""

import os
import re
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from typer import Argument, Option

Item = TypeVar("Item")
INTERRUPTED = 130

_TABLE = "Reading the table"
Sheet = Annotated[str | None, Option(help="The workbook's sheet, or the zip archive's file.", rich_help_panel=_TABLE)]
Decimal = Annotated[str | None, Option(help="The decimal mark: . or ,", rich_help_panel=_TABLE)]
Encoding = Annotated[str | None, Option(help="The text's encoding, like cp1250.", rich_help_panel=_TABLE)]
Header = Annotated[
    bool | None,
    Option(
        "--header/--no-header",
        help="Whether a row holds the names; without one they are 1, 2, 3, … Inferred if left out.",
        rich_help_panel=_TABLE,
    ),
]
DateOrder = Annotated[
    Literal["dmy", "mdy", "ymd"] | None, Option(help="The order of the parts of 01/02/03.", rich_help_panel=_TABLE)
]
Missing = Annotated[list[str] | None, Option(help="A cell that means missing, like -999.", rich_help_panel=_TABLE)]
Label = Annotated[list[str] | None, Option(help="A class that looks missing, like NA.", rich_help_panel=_TABLE)]
Categorical = Annotated[list[str] | None, Option(help="Read this column as categories.", rich_help_panel=_TABLE)]
Ignore = Annotated[list[str] | None, Option(help="Leave this column out.", rich_help_panel=_TABLE)]
Task = Annotated[
    Literal["classes", "numbers"] | None,
    Option(help="What the target holds; inferred if left out.", rich_help_panel=_TABLE),
]
Source = Annotated[str, Argument(metavar="[DATA]", help="xor, digits, series, or a table with --target.")]
Target = Annotated[list[str] | None, Option(help="The table's column to predict; repeat it for several.")]
Recipe = Annotated[
    Literal["default", "book"],
    Option(help="The book's scales all to [0, 1], and trains sigmoids on the squared error, row by row."),
]
Device = Annotated[str, Option(help="cpu, cuda, cuda:N or mps.")]
LogDir = Annotated[Path, Option(help="Where TensorBoard's logs and the figures go.")]
Log = Annotated[bool, Option(help="Write the logs and figures.")]


def parse_layers(text: str) -> list[int]:
    """Layer sizes, written 2-4-1 or 2,4,1."""
    if not re.fullmatch(r"\d+([-, ]+\d+)*", text.strip()):
        raise ValueError(f"layers are sizes written like 2-4-1, not {text!r}")
    return [int(size) for size in re.findall(r"\d+", text)]


def parse_list(text: str, kind: Callable[[str], Item], option: str) -> list[Item]:
    """Values with commas between them."""
    try:
        return [kind(part.strip()) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes values with commas between them, not {text!r}") from None


def parse_formula(text: str | None) -> Any:
    """A built-in's name, or FILE.py:NAME for an object that the user's own script defines."""
    file, _, name = (text or "").rpartition(":")
    if not file.endswith(".py"):
        return text
    defined = runpy.run_path(file)
    if name not in defined:
        raise ValueError(f"{file} does not define {name!r}")
    return defined[name]


def check_output(path: Path, *inputs: str | Path) -> None:
    """Refuses, before the work starts, a path that cannot be written or that the work reads."""
    if not path.absolute().parent.is_dir() or path.is_dir():
        raise ValueError(
            f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "its folder does not exist")
        )
    if not os.access(path.absolute().parent, os.W_OK):
        raise ValueError(f"cannot write {path}: its folder is read-only")
    if path.exists() and any(Path(source).exists() and path.samefile(source) for source in inputs):
        raise ValueError(f"{path} is an input of this command, and would be overwritten; choose another --out")
