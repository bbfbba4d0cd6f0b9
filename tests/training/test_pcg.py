import numpy as np
import pytest

from retroprop.training.pcg import Streams


@pytest.mark.parametrize(("start", "draws"), [(0, 1), (0, 9), (12345, 4), (2**70, 2)])
def test_the_streams_are_numpys(start, draws):
    near_powers = [2**power + step for power in range(1, 63) for step in (-1, 0, 1)]
    seeds = np.array([0, 2**63 - 1, *near_powers, *np.random.default_rng(0).integers(2**63, size=500)])
    expected = [np.random.PCG64(seed).advance(start).random_raw(draws) for seed in seeds]
    assert np.array_equal(Streams(seeds).raw(start, draws), expected)
