"""Parsers for the values that several commands take."""

import re
from collections.abc import Callable
from typing import TypeVar

Item = TypeVar("Item")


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
