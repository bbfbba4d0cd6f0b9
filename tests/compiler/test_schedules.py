import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import retroprop as rp
from retroprop.kernel import plan
from retroprop.training import loop
from tests.support import flat, gap, mlp, rows


def assert_matches_the_matrix_form(sizes, count, bias=True, weighted=False, **options):
    x, y = rows(sizes, count)
    # A rate that is stable at every width: an unstable run magnifies rounding, whatever computes it.
    options |= {"epochs": 2, "validation": rows(sizes, 5, seed=1), "lr": 0.003}
    if weighted:
        options["row_weights"] = (torch.arange(count) + 1) % 3
    found, expected = (
        rp.train(mlp(sizes, activation="tanh", bias=bias), x, y, engine=engine, **options)
        for engine in ("kernel", "matrix")
    )
    assert gap(found.net, expected.net) < 1e-12
    assert found.losses == pytest.approx(expected.losses, rel=1e-11)
    assert found.validation_losses == pytest.approx(expected.validation_losses, rel=1e-11)
    assert found.updates == expected.updates


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 70), min_size=2, max_size=4),
    st.sampled_from([1, 2, 3, 5, 6, 7, 16]),
    st.booleans(),
    st.booleans(),
)
def test_generated_shapes(sizes, batch_size, bias, weighted):
    assert_matches_the_matrix_form(sizes, 37, bias, weighted, batch_size=batch_size)


@pytest.mark.parametrize("registers", [(16, 12), (64, 24)], ids=["128-bit", "512-bit"])
@pytest.mark.parametrize("batch_size", [1, 9])
def test_other_cpus_vector_widths(registers, batch_size, monkeypatch):
    monkeypatch.setattr(plan, "vector_registers", lambda: registers)
    assert_matches_the_matrix_form([19, 70, 33, 3], 20, batch_size=batch_size)


@pytest.mark.parametrize("sizes", [[30, 40, 2], [150, 300, 3]], ids=["parts of the rows", "parts of the weights"])
@pytest.mark.parametrize("batch_size", [250, None])
def test_a_team_of_threads_changes_no_bit(sizes, batch_size, monkeypatch):
    assert_matches_the_matrix_form(sizes, 601, weighted=True, batch_size=batch_size)
    results = []
    for threads in (1, 2, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        x, y = rows(sizes, 601)
        options = {"row_weights": y[:, 0].round(), "validation": (x[:300], y[:300]), "batch_size": batch_size}
        run = rp.train(mlp(sizes, activation="tanh"), x, y, epochs=3, lr=0.05, **options)
        results.append(np.concatenate([flat(run.net), run.losses, run.validation_losses]))
    assert all(np.array_equal(results[0], other) for other in results)


@pytest.mark.parametrize("sizes", [[9, 61, 5], [70, 3, 50, 2]], ids=["along the outputs", "along the inputs"])
def test_deferring_updates_to_the_next_row_changes_only_rounding(sizes, monkeypatch):
    assert_matches_the_matrix_form(sizes, 23, weighted=True)
    runs = []
    for seconds in (0.1, 0):  # at 0, each stretch is one row, and settles it
        monkeypatch.setattr(loop, "_STRETCH_SECONDS", seconds)
        net = mlp(sizes)
        net.layers[1].weight.requires_grad_(False)
        runs.append(rp.train(net, *rows(sizes, 23), epochs=3))
    assert gap(runs[0].net, runs[1].net) == 0
    assert torch.equal(runs[0].net.layers[1].weight, mlp(sizes).layers[1].weight)
