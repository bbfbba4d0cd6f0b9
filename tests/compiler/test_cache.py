import os
import shutil
from pathlib import Path

import pytest

import retroprop as rp
from retroprop.compiler import cache, native, tracing
from tests.compiler.harness import forget_kernels
from tests.support import gap, mlp, python

TRAIN = """
import retroprop as rp
from retroprop.compiler import cache
written, write = [], cache.write
cache.write = lambda *given: written.append(write(*given))
for rows, lr in ((4, 0.1), (3, 0.4)):
    run = rp.train(rp.MLP([2, 3, 1], seed=0), *(part[:rows] for part in rp.datasets.xor()), lr=lr, epochs=rows)
print(run.engine, run.loss, len(written), rp.__file__)
"""


@pytest.mark.slow
def test_two_processes_fill_an_empty_cache_and_a_third_compiles_nothing(tmp_path):
    racing = [python(TRAIN, background=True, RETROPROP_CACHE_DIR=tmp_path) for _ in range(2)]
    first, second = (process.communicate()[0].split() for process in racing)
    third = python(TRAIN, RETROPROP_CACHE_DIR=tmp_path).split()
    assert first[:2] == second[:2] == third[:2]
    assert (first[0], max(first[2], second[2]), third[2]) == ("kernel", "2", "0")  # one trains, and one measures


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


@pytest.fixture
def train_afresh(monkeypatch, tmp_path):
    """Trains as a new process would. Returns the net, and how many kernels it compiled."""
    texts, compile_text = [], native._object_code
    monkeypatch.setattr(native, "_object_code", lambda text: texts.append(text) or compile_text(text))

    def train():
        forget_kernels(monkeypatch, tmp_path)
        texts.clear()
        return rp.train(mlp([2, 3, 1]), *rp.datasets.xor(), epochs=5, engine="kernel").net, len(texts)

    return train


def with_a_flipped_bit(content):
    return content[:200] + bytes([content[200] ^ 1]) + content[201:]


DAMAGE = {
    "cut": lambda own, other: own[: len(own) // 2],
    "emptied": lambda own, other: b"",
    "zeroed": lambda own, other: bytes(len(own)),
    "one bit": lambda own, other: with_a_flipped_bit(own),
    "lengthened": lambda own, other: own + b"\0",
    "renamed": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_replaced(damage, train_afresh, tmp_path):
    expected, count = train_afresh()
    paths = sorted(tmp_path.iterdir())
    contents = [path.read_bytes() for path in paths]
    assert count == len(paths) == 2
    for path, own, other in zip(paths, contents, reversed(contents), strict=True):
        path.write_bytes(DAMAGE[damage](own, other))
    for compiles in (2, 0):
        net, count = train_afresh()
        assert (gap(net, expected), count) == (0, compiles)


def test_an_entry_that_cannot_be_written_is_compiled_each_time(train_afresh, tmp_path):
    expected, _ = train_afresh()
    for path in (paths := sorted(tmp_path.iterdir())):
        path.unlink()
        path.mkdir()
    for _ in range(2):
        net, count = train_afresh()
        assert (gap(net, expected), count) == (0, 2)
    assert sorted(tmp_path.iterdir()) == paths


def test_an_entry_from_other_source_code_is_not_used(train_afresh, monkeypatch):
    assert [train_afresh()[1] for _ in range(2)] == [2, 0]
    monkeypatch.setattr(native, "_source_digest", lambda _: b"another release")
    assert train_afresh()[1] == 2


def test_a_full_cache_drops_the_entries_that_went_unused_for_longest(monkeypatch, tmp_path):
    forget_kernels(monkeypatch, tmp_path)
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(tmp_path / f"{key}.kernel", (age, age))
    assert cache.read("a") == bytes(1000)
    cache.write("d", bytes(1000))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "d", "notes"]


def test_a_warm_call_traces_and_compiles_nothing(monkeypatch):
    def calls(rows, lr):
        x, y = (part[:rows] for part in rp.datasets.xor())
        for method in ("delta", "autograd"):
            yield rp.train(mlp([2, 3, 1]), x, y, lr=lr, epochs=rows, method=method).engine
        yield rp.sweep([2, 3, 1], x, y, lr=lr, seeds=range(9 * rows), epochs=rows).engine

    first, work = list(calls(4, 0.1)), []
    for owner, name in ((tracing, "_record"), (native.Kernel, "__init__")):
        monkeypatch.setattr(owner, name, lambda *given, name=name: work.append(name))
    assert list(calls(3, 0.4)) == first == ["kernel", "compiled", "kernel"]
    assert work == []


def test_compiling_for_a_cpu_imports_no_other_compiler(tmp_path):
    code = """
    import sys, torch, retroprop as rp
    x, y = rp.datasets.xor()
    own = rp.Activation(torch.nn.functional.elu, lambda s, a: torch.where(s > 0, 1, a + 1))
    net = rp.MLP([2, 3, 3, 3, 3, 1], activation=[own, "gelu", "softplus", "silu"], output="sigmoid", seed=0)
    both = rp.compare(net, x, y, loss="binary_cross_entropy", optimizer="adam", epochs=1)
    swept = rp.sweep([2, 3, 2], x, y, output="softmax", loss="cross_entropy", method="autograd", seeds=[0, 1], epochs=1)
    imported = {"torch._dynamo", "sympy", "numba"} & set(sys.modules)
    print(both.delta.engine, both.autograd.engine, swept.engine, *imported)
    """
    assert python(code, RETROPROP_CACHE_DIR=tmp_path).split() == ["kernel", "compiled", "compiled"]
