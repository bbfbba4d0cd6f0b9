"""Finding columns by name, as people type names."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable

import pandas as pd

from retroprop.tables.reading.cells import first_few


def name_key(name: Hashable) -> str:
    """One spelling for `Body Mass`, `body_mass `, `BODY.MASS` and `# body mass`, as NumPy writes a first name."""
    return re.sub(r"^[#%](?=.)|[\s_.]+", " ", unicodedata.normalize("NFKC", str(name)).casefold().strip()).strip()


def find_column(frame: pd.DataFrame, name: Hashable) -> Hashable:
    """The frame's own label for `name`: the exact one, or else the one that differs in case or spacing."""
    return find_columns(frame, [name])[0]


def find_columns(frame: pd.DataFrame, names: Iterable[Hashable]) -> list[Hashable]:
    labels_by_key = defaultdict(list)
    for label in frame.columns:
        labels_by_key[name_key(label)].append(label)
    found = []
    for name in names:
        alike = labels_by_key.get(name_key(name), [])
        matches = [label for label in alike if str(label) == str(name)] or alike
        if not matches:
            raise ValueError(f"The table has no column {str(name)!r}. {_suggestion(frame, name)}")
        if len(matches) > 1:
            raise ValueError(f"The table has {len(matches)} columns named {str(name)!r}. Rename all but one.")
        found.append(matches[0])
    return found


def names_an_identifier(name: Hashable) -> bool:
    """True for `id`, `customer_id`, `PassengerId`, and the names that pandas and R give to row numbers."""
    words = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)))
    pattern = r"(.* )?id|id .*|index|idx|row ?(names?|number|no)?|no|nr|#|unnamed: \d+|"
    return re.fullmatch(pattern, words) is not None


def _suggestion(frame: pd.DataFrame, name: Hashable) -> str:
    labels = {name_key(label): repr(str(label)) for label in frame.columns}
    near = difflib.get_close_matches(name_key(name), labels, n=1)
    return (
        f"Did you mean {labels[near[0]]}? " if near else ""
    ) + f"Its columns are {first_few(list(labels.values()), 20)}."
