import shutil
from pathlib import Path

import retroprop as rp
from tests.support import python

TRAIN = """
import retroprop as rp
from retroprop.kernel import cache
written, write = [], cache.write_kernel
cache.write_kernel = lambda *given: written.append(write(*given))
for rows, lr in ((4, 0.1), (3, 0.4)):
    run = rp.train(rp.MLP([2, 3, 1], seed=0), *(part[:rows] for part in rp.datasets.xor()), lr=lr, epochs=rows)
print(run.engine, run.loss, len(written), rp.__file__)
"""


def test_two_processes_fill_an_empty_cache_and_a_third_compiles_nothing(tmp_path):
    racing = [python(TRAIN, background=True, RETROPROP_CACHE_DIR=tmp_path) for _ in range(2)]
    first, second = (process.communicate()[0].split() for process in racing)
    third = python(TRAIN, RETROPROP_CACHE_DIR=tmp_path).split()
    assert first[:2] == second[:2] == third[:2]
    assert (first[0], max(first[2], second[2]), third[2]) == ("kernel", "1", "0")


def test_it_writes_nothing_into_its_install_and_needs_no_cache(tmp_path):
    shutil.copytree(Path(rp.__file__).parent, tmp_path / "retroprop", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "a file").touch()  # nothing can be created below it, not even by root
    before = set(tmp_path.rglob("*"))
    printed = python(
        TRAIN, PYTHONPATH=tmp_path, PYTHONDONTWRITEBYTECODE=1, RETROPROP_CACHE_DIR=tmp_path / "a file" / "cache"
    )
    assert printed.startswith("kernel")
    assert str(tmp_path) in printed
    assert set(tmp_path.rglob("*")) == before
