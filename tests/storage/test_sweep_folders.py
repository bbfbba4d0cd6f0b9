"""A sweep's folder never gives stale or damaged results."""

import json

import pandas as pd
import pytest
import torch

import retroprop as rp
from retroprop.training.sweeps.blocks import Block
from tests.support import ENGINES, gap, mlp, on, rows

SIZES = [3, 4, 2]
X, Y = rows(SIZES, 10)


def sweep(net=SIZES, x=X, **options):
    return rp.sweep(net, x, Y, **{"seeds": range(3), "epochs": 2, "dtype": torch.float64} | options)


def frozen(value):
    net = mlp(SIZES)
    net.layers[0].bias.requires_grad_(False).fill_(value)
    return net


def branching(limit):
    def step(w, g, settings):
        return w - settings.lr * (g if g.norm() < limit else g / g.norm())

    return rp.UpdateRule(step)


# Each gives options that depend on a number, and only where no probe would notice it.
EDITS = {
    "rule": lambda k: {"optimizer": rp.UpdateRule(lambda w, g, s: w - s.lr * g.clamp(-100 * k, 100 * k))},
    "branch": lambda k: {"optimizer": branching(100 * k)},
    "loss": lambda k: {"loss": rp.Loss(lambda a, y: ((a - y) ** 2).clamp(max=99 * k), lambda a, y: 2 * (a - y))},
    "activation": lambda k: {"activation": rp.Activation(lambda s: s.clamp(max=100 * k), lambda s, a: 1)},
    "tensor": lambda k: {"activation": rp.Activation(torch.tensor(100.0 * k).minimum, lambda s, a: 1)},
    "constant": lambda k: {"optimizer": rp.adam(eps=1e-8 + k * 1e-20)},
    "schedule": lambda k: {"schedule": lambda epoch: 1 / (1 + k * epoch)},
    "frozen": lambda k: {"net": frozen(k)},
    "order": lambda k: {"shuffle_seed": [0, 1, k + 1]},
    "rows": lambda k: {"x": X + (k - 1) * 1e-12},
    "row weights": lambda k: {"row_weights": [k] + [1] * 9},
}


@pytest.mark.filterwarnings("ignore:.*is not compiled")
@pytest.mark.parametrize("method", ["delta", "autograd"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_equal_call_is_served_and_an_edited_one_refused(edit, method, tmp_path, monkeypatch):
    first = sweep(folder=tmp_path, method=method, **EDITS[edit](1))
    monkeypatch.setattr(Block, "train", None)
    pd.testing.assert_frame_equal(sweep(folder=tmp_path, method=method, **EDITS[edit](1)).table, first.table)
    with pytest.raises(ValueError, match="different sweep"):
        sweep(folder=tmp_path, method=method, **EDITS[edit](2))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:-64] + bytes(64),
        lambda data: data.replace(b'"F64"', b'"I64"', 1),
        lambda data: data.replace(b'"loss"', b'"lost"'),
    ],
    ids=["empty", "cut", "zeroed", "dtype", "name"],
)
def test_a_damaged_block_is_trained_again(engine, spoil, tmp_path):
    first = sweep(folder=tmp_path, **on(engine))
    block = next(tmp_path.glob("block*"))
    block.write_bytes(spoil(block.read_bytes()))
    with pytest.warns(RuntimeWarning, match="trained again"):
        second = sweep(folder=tmp_path, **on(engine))
    pd.testing.assert_frame_equal(second.table, first.table, check_exact=True)
    assert gap(second.net(2), first.net(2)) == 0
    assert sweep(folder=tmp_path, **on(engine)).notes == []


def test_a_damaged_manifest_is_refused_or_changes_nothing(tmp_path):
    first, path = sweep(folder=tmp_path), tmp_path / "sweep.json"
    sound = path.read_bytes()
    flipped = [sound[:k] + bytes([sound[k] ^ 1]) + sound[k + 1 :] for k in range(len(sound))]
    odd = [json.dumps(json.loads(sound) | {key: value}).encode() for key in json.loads(sound) for value in (1, None)]
    for damaged in (b"", b"[]", *flipped, *odd):
        path.write_bytes(damaged)
        try:
            assert sweep(folder=tmp_path).table.equals(first.table)
        except ValueError as error:
            assert str(tmp_path) in str(error)
