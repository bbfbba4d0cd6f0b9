import warnings

import numpy as np
import pandas as pd
import pytest

from retroprop.tables.reading.columns import Columns
from retroprop.tables.reading.novelty import number_ranges, warn_of_novelty

TRAINING = pd.DataFrame({"sex": ["male", "female"], "x": [0, 100], "day": ["2024-01-01", "2024-03-01"]})


def findings(**changes):
    columns = Columns.fit(TRAINING)
    ranges = number_ranges(columns.transform(TRAINING)[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_of_novelty(columns, ranges, *columns.transform(pd.concat([TRAINING] * 2).assign(**changes)))
    return [str(warning.message) for warning in caught]


def test_a_few_strange_values_pass():
    assert findings(sex=["M", "male", "male", "MALE"], x=[500, 103, -2, 50]) == []


def test_each_strange_column_is_named_once():
    levels, number, day = findings(sex=list("MFMF"), x=[110, 150, np.nan, 50], day="2025-07-01")
    assert "'sex': 4 of 4" in levels and "'female', 'male'" in levels
    assert "'x': 2 of 3" in number and "0 to 100" in number
    assert "2024-01-01 to 2024-03-01" in day


def test_an_arrays_columns_go_by_place():
    with pytest.warns(UserWarning, match="Column 1: 1 of 1"):
        warn_of_novelty(None, [[0, 0], [1, 1]], np.array([[0.5, 9]]), np.empty((1, 0)))
