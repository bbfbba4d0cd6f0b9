"""Labels: which spellings mean the same one, and which numbers are really labels."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import pandas as pd

from retroprop.tables.reading.cells import MISSING, first_few, sample
from retroprop.tables.reading.numerals import NUMERAL, is_typed_number

_RARE = 0.05  # of the cells that are spelled alike
_FEW_VALUES = 30
_TRUTH = {"true": "1", "false": "0"}
_SHORT_WORDS = {"no", "ok", "up", "si", "ja"}
_CODE = r"[A-Z].*\d.*|[a-z]+[-_]?\d.*|\d+[- ]?[A-JLN-Z][A-Z\d]*"  # 12K and 5M are amounts


def label_key(spelling: str) -> str:
    """One key for spellings that differ only in case, or in how a number is written; "" for a missing value."""
    key = _tidy(spelling).casefold()
    if spelling.lower() in MISSING:
        return ""
    if re.fullmatch(r"[-+]?[\d.]+(?:e[-+]?\d+)?", key := _TRUTH.get(key, key), re.ASCII):
        with suppress(ValueError):
            return f"{float(key) + 0.0:.15g}" if abs(float(key)) < 1e15 else key  # longer codes would lose digits
    return key


def _tidy(spelling: str) -> str:
    """The spelling without what never tells two labels apart: spacing, Unicode form, and a final `.` or `.0`."""
    text = " ".join(unicodedata.normalize("NFKC", spelling).split())
    return text.lower() if text.lower() in _TRUTH else re.sub(r"^(-?\d+)\.0$|([A-Za-z])\.$", r"\1\2", text)


class Labels(NamedTuple):
    of_spelling: dict[str, str]  # "" for a missing value
    counts: Counter[str]
    joined: str  # in words, the rare spellings that were read as common ones

    def alike(self) -> list[str]:
        """Two labels that differ only in case or in how a number is written, if there are any."""
        first_by_key: dict[str, str] = {}
        for label in filter(None, self.counts):
            if (first := first_by_key.setdefault(label_key(label), label)) != label:
                return [first, label]
        return []


def count_labels(text: pd.Series, never_missing: Collection[str] = ()) -> Labels:
    """A column's labels, each in its commonest spelling.

    A rare MALE joins a common male. But where two such spellings are common, as AA and Aa are, all stay apart.
    """
    counts = dict(zip((found := text.value_counts()).index.tolist(), found.tolist(), strict=True))
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for spelling in counts:
        groups[label_key(spelling)][_tidy(spelling)].append(spelling)
    absent = [spelling for spellings in groups.pop("", {}).values() for spelling in spellings]
    of_spelling = {s: s if s in never_missing or _is_a_code(s, counts.keys() - absent) else "" for s in absent}
    joined = []
    for group in groups.values():
        sizes = {spellings[0]: sum(map(counts.__getitem__, spellings)) for spellings in group.values()}
        commonest, *rest = sorted(sizes, key=sizes.__getitem__, reverse=True)
        rare = max(_RARE * sum(sizes.values()), sizes[commonest] > 1)
        joins = all(sizes[other] <= rare for other in rest)
        of_spelling |= {s: commonest if joins else spellings[0] for spellings in group.values() for s in spellings}
        joined += [f"{other!r} is read as {commonest!r}" for other in rest if joins]
    labels: Counter[str] = Counter()
    for spelling, count in counts.items():
        labels[of_spelling[spelling]] += count
    return Labels(of_spelling, labels, first_few(joined))


def _is_a_code(spelling: str, others: Collection[str]) -> bool:
    """True for NA beside EU and AS, and for Na beside Ca and Mg."""
    if spelling.lower() != "na":
        return False
    cases = [*map(str.isupper, spelling)]
    alike = [o for o in others if o.isalpha() and [*map(str.isupper, o)] == cases and o.lower() not in _SHORT_WORDS]
    return 2 * len(alike) >= max(1, len(others))


class Levels:
    """Finds a cell's place among a column's levels: by its spelling, or else by a key that only one level has."""

    def __init__(self, levels: Sequence[str]) -> None:
        keys = [label_key(level) for level in levels]
        self._by_spelling = {_tidy(level): code for code, level in enumerate(levels)}
        self._by_key = {key: code for code, key in enumerate(keys) if keys.count(key) == 1 or not levels[code]}

    def code(self, spelling: str) -> int:
        """-1 for an unknown one."""
        code = self._by_spelling.get(_tidy(spelling))
        return self._by_key.get(label_key(spelling), -1) if code is None else code


def holds_codes(cells: pd.Series) -> bool:
    """Whether a column of mostly numbers holds labels. A stray word among measurements does not make it so."""
    if is_typed_number(cells):
        return False
    text = sample(cells)
    is_number = text.str.fullmatch(rf"{NUMERAL}|(?i:[-+]?inf(?:inity)?|true|false)")
    numbers, words = text[is_number], text[~is_number]
    if len(numbers) < 0.2 * len(text):  # measurements with a unit
        return False
    codes = words[words.str.fullmatch(_CODE)] if len(words) else words
    if codes.nunique() >= 3 or len(codes) >= max(2, 0.05 * len(text)):  # PX 14237 among 81502
        return True
    if numbers.nunique() > min(_FEW_VALUES, len(numbers) / 2):
        return False
    if numbers.str.fullmatch(r"\d+").all():  # 3+ among 0, 1 and 2
        return len(words) >= max(2, 0.02 * len(text))
    return bool(count_labels(numbers[numbers.str.fullmatch(r"\d+\.\d+")]).alike())  # the versions 3.1 and 3.10
