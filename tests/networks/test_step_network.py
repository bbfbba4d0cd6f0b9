from itertools import product

import pytest
import torch

import retroprop as rp

PAIRS = [[1, 1], [1, 0], [0, 1], [0, 0]]


def test_the_class_notes_and_has_its_boundary_at_five_quarters():
    gate = rp.StepNetwork.and_()
    assert gate(PAIRS).flatten().tolist() == [1, 0, 0, 0]
    assert (gate.w(1, 1, 1), gate.w(1, 2, 1), gate.u(2, 1)) == (4, 4, -5)
    assert gate([[0.25, 1.0], [0.25, 0.999]]).flatten().tolist() == [1, 0]


def test_a_sum_of_exactly_zero_fires():
    line = rp.StepNetwork([([[1, 1]], [1])])
    assert line([[0.5, 0.5], [0.5, 0.499]]).flatten().tolist() == [1, 0]


def test_xor_from_two_lines():
    net = rp.StepNetwork.xor(dtype=torch.float64)
    assert net.sizes == (2, 2, 1)
    assert torch.equal(net(PAIRS), rp.datasets.xor()[1])


def test_all_256_functions_of_three_inputs():
    x = list(product((1, 0), repeat=3))
    for answers in product((0, 1), repeat=8):
        assert rp.StepNetwork.from_truth_table(x, answers)(x).flatten().tolist() == list(answers)


def test_a_partial_table_with_several_outputs_answers_zero_elsewhere():
    x, y = rp.datasets.digits()
    net = rp.StepNetwork.from_truth_table(x, y, dtype=torch.float64)
    assert torch.equal(net(x), y)
    assert net(list(product((0, 1), repeat=7))).any(1).sum() == 9


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: rp.StepNetwork([]), "at least one layer"),
        (lambda: rp.StepNetwork([([[1, 1]], [1]), ([[1, 1]], [1])]), r"layer 3 .* \(1, 1\), not \(1, 2\)"),
        (lambda: rp.StepNetwork([([[1, float("nan")]], [1])]), "finite"),
        (lambda: rp.StepNetwork.from_truth_table(PAIRS, [1, 0, 0, 2]), "only 0 and 1"),
        (lambda: rp.StepNetwork.from_truth_table(PAIRS, [[1], [0]]), "4 rows and y has 2"),
        (lambda: rp.StepNetwork.from_truth_table([[1], [1]], [1, 0]), "two different answers"),
        (lambda: rp.train(rp.StepNetwork.xor(), *rp.datasets.xor()), "cannot train"),
    ],
)
def test_refusals_name_their_cause(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
