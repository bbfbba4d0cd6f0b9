"""Weka's ARFF: a list of attributes above ordinary rows. scipy's reader takes neither text nor sparse rows."""

import re

import pandas as pd

from retroprop.tables.reading.delimited import choose_separator, split_cells
from retroprop.tables.reading.header import Grid, Header
from retroprop.tables.reading.layout import cut_table

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_VALUE = rf"{_QUOTED}|[^\s,{{}}]+"


def is_arff(text: str) -> bool:
    return re.match(r"(?:\s*%.*\n)*+\s*@relation\b", text, re.IGNORECASE) is not None


def read_arff(text: str) -> pd.DataFrame:
    """The cells as text. Nominal attributes are categorical, even if their values are numbers."""
    text = re.sub(r"(?m)^[ \t]*%.*", "", text)
    if not (data := re.search(r"(?im)^[ \t]*@data\b.*", text)):
        raise ValueError("The ARFF file has no @data line.")
    attributes = re.findall(rf"(?im)^[ \t]*@attribute\s+({_VALUE})\s*(.*)", text[: data.start()])
    if not attributes or any(kind.lower().startswith("relational") for _, kind in attributes):
        raise ValueError("The ARFF file is not a flat table: it needs @attribute lines, and no relational one.")
    # A sparse row leaves out zeros, and for a nominal attribute its first value.
    zeros: list[str] = [first[1] if (first := re.match(rf"{{\s*({_VALUE})", kind)) else "0" for _, kind in attributes]

    def dense(row: re.Match[str]) -> str:
        given = dict(re.findall(rf"(\d+)\s+({_VALUE})", row[1]))
        return ",".join(given.get(str(k), zero) for k, zero in enumerate(zeros))

    body = "\n" * text.count("\n", 0, data.end()) + re.sub(r"(?m)^[ \t]*{(.*)}", dense, text[data.end() :])
    quote = first[1] if (first := re.search(r"""(?m)(?:^|[,\s])(['"])""", body)) else "'"
    separator = "," if "," in body or len(attributes) == 1 else choose_separator(body, ())
    names = [name.strip("'\"") for name, _ in attributes]
    table = cut_table(Grid(split_cells(body, separator, quote, escape="\\")), Header(names, 0))
    nominal = [name for name, (_, kind) in zip(table, attributes, strict=False) if kind.startswith("{")]
    return table.mask(table == "").astype(dict.fromkeys(nominal, "category"))
