import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from retroprop import checksummed
from tests.support import python

HEADER = {"kind": "net", "rate": 1e-08, "limits": [float("inf"), None], "names": {"año": True}}
ARRAYS = {
    "a0": np.arange(6.0).reshape(2, 3),
    "a2": np.arange(4, dtype=np.int32),
    "flags": np.array([True, False]),
    "one": np.array(1.5, np.float32),
    "empty": np.empty((0, 2)),
}


@pytest.fixture
def path(tmp_path):
    checksummed.write(tmp_path / "file", HEADER, ARRAYS)
    return tmp_path / "file"


def described(arrays):
    return {name: (array.dtype.name, array.shape, array.tolist()) for name, array in arrays.items()}


def test_what_is_written_is_read(path):
    header, arrays = checksummed.read(path)
    assert header == HEADER | {"version": 2, "checksum": header["checksum"]}
    assert described(arrays) == described(ARRAYS)


def test_numpys_numbers_and_any_layout_in_memory(path):
    grid = np.arange(6.0).reshape(2, 3)
    given = {"transposed": grid.T, "reversed": grid[::-1], "one row": grid[:1][::-1], "big-endian": grid.astype(">f8")}
    checksummed.write(path, {"numbers": (np.int64(1), np.float32(0.5), np.True_), "by number": {2: 1, 10: 0}}, given)
    header, arrays = checksummed.read(path)
    assert (header["numbers"], header["by number"]) == ([1, 0.5, True], {"2": 1, "10": 0})
    assert described(arrays) == described(given)


def test_no_flipped_bit_reads_as_something_else(path):
    sound, (header, _) = path.read_bytes(), checksummed.read(path)
    refused = 0
    for bit in range(8 * len(sound)):
        damaged = bytearray(sound)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            found, arrays = checksummed.read(path)
        except ValueError as error:
            assert path.name in str(error)
            refused += 1
        else:  # 1e-08 and 1E-08 are one number
            assert (found, described(arrays)) == (header, described(ARRAYS))
    assert refused > 0.99 * 8 * len(sound)


@pytest.mark.parametrize(
    "change",
    [
        lambda arrays: arrays | {"a0": arrays["a0"].reshape(3, 2)},
        lambda arrays: arrays | {"a0": arrays["a0"].view(np.int64)},
        lambda arrays: {name.replace("a2", "a3"): array for name, array in arrays.items()},
    ],
)
def test_the_same_bytes_under_another_shape_dtype_or_name(change, path):
    header, arrays = checksummed.read(path)
    path.write_bytes(safetensors.numpy.save(change(arrays), {"retroprop": json.dumps(header)}))
    with pytest.raises(ValueError, match="checksum"):
        checksummed.read(path)


def test_a_version_1_file_says_its_version_and_no_other_digit_will_do(path):
    old = Path(__file__).parent / "storage" / "version-1" / "run.safetensors"
    assert checksummed.read(old)[0]["version"] == 1
    for digit in b"023456789":
        path.write_bytes(old.read_bytes().replace(b'version\\": 1', b'version\\": %c' % digit))
        with pytest.raises(ValueError, match="damaged"):
            checksummed.read(path)


def test_it_needs_no_torch():
    assert python("import sys, retroprop.checksummed; print('torch' in sys.modules)").strip() == "False"
