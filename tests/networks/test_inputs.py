import numpy as np
import pandas as pd
import pytest
import torch

import retroprop as rp
from tests.support import gap, mlp

COLUMN = np.array([[0.25], [0.5], [0.75]])
RECORDS = np.array([(0.25, 1), (0.5, 2)], [("value", "f8"), ("flag", "i1")])
LAYOUTS = {
    "reversed": COLUMN[::-1],
    "one reversed row": COLUMN[:1][::-1],
    "one flipped column": np.flip(COLUMN, 1),
    "a field of records": RECORDS["value"][:, None],
    "a field of one record": RECORDS["value"][:1, None],
    "broadcast": np.broadcast_to(0.5, (3, 1)),
    "big-endian": COLUMN.astype(">f8"),
    "a reversed frame": pd.DataFrame(COLUMN).iloc[:1].iloc[::-1],
    "nothing masked": np.ma.array(COLUMN, mask=False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_in_memory_is_the_same_rows(layout):
    odd = LAYOUTS[layout]
    plain, nets = np.asarray(odd).tolist(), (mlp([1, 2, 1]), mlp([1, 2, 1]))
    for net, rows in zip(nets, (odd, plain), strict=True):
        rp.train(net, rows, rows, row_weights=rows, validation=(rows, rows), epochs=2, engine="matrix")
    assert gap(*nets) == 0
    assert torch.equal(nets[0](odd), nets[0](plain))


def test_reversed_weights_and_shares():
    backward = np.array([1.0, 2.0])[::-1]
    assert rp.Perceptron(2).set(backward, backward[:1]).weight.tolist() == [[2, 1]]
    assert rp.Ensemble([mlp([1, 1]), mlp([1, 1])], backward).shares.tolist() == [2, 1]


MASKED = np.ma.masked_equal([[0.0, 1], [1, -9999]], -9999)
X = np.eye(2)


@pytest.mark.parametrize(
    ("call", "name", "place"),
    [
        (lambda net: net(MASKED), "x", "row 1, column 1"),
        (lambda net: rp.train(net, MASKED, X), "x", "row 1, column 1"),
        (lambda net: rp.train(net, list(MASKED), X), "x", "row 1, column 1"),
        (lambda net: rp.gradients(net, X, MASKED), "y", "row 1, column 1"),
        (lambda net: rp.train(net, X, X, validation=(MASKED, X)), "the validation x", "row 1, column 1"),
        (lambda net: rp.train(net, X, X, row_weights=MASKED[1]), "row_weights", "row 1"),
        (lambda net: rp.sweep([2, 2], MASKED, X), "x", "row 1, column 1"),
    ],
)
def test_a_masked_cell_is_refused_as_missing(call, name, place):
    with pytest.raises(ValueError, match=rf"^{name} has a masked \(missing\) value at {place};"):
        call(mlp([2, 2]))
