import math
import re
import signal

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import retroprop as rp
from retroprop.book.lesson import Lesson
from retroprop.book.results import Check


def words(result):
    return " ".join(repr(result).split())


def sheets(result):
    return [part for part in result.text if not isinstance(part, str)]


@pytest.fixture(scope="module")
def perceptron():
    return rp.book.run("perceptron", epochs=100)


@pytest.mark.parametrize(("name", "printed", "stated"), [("steps", 1, 5), ("minimum", 12, 2), ("worked", 5, 0)])
def test_every_printed_number_and_every_claim_comes_out(name, printed, stated):
    result = rp.book.run(name)
    assert (len(result.checks), len(result.claims)) == (printed, stated)
    assert [check for check in result.checks + result.claims if not check.agrees] == []


def test_a_wrong_power_would_show_in_the_calculus_examples():
    chained, partials = rp.book.run("minimum").claims
    assert (chained.ours, partials.ours) == ((-162 * 2**5,), (2 * 3, 3 * 5**2, 4 * 7**3))


def test_the_sigmoid_is_tabulated_from_minus_ten_to_ten():
    result = rp.book.run("worked")
    cells = [cell for row in sheets(result)[0].rows for cell in row]
    table = dict(zip(map(int, cells[::2]), cells[1::2], strict=True))
    assert table == {s: f"{1 / (1 + math.exp(-s)):.5f}" for s in range(-10, 11)}
    curve, _, slope = result.figures["sigmoid"].axes[0].lines
    assert slope.get_ydata()[1:-1] == pytest.approx(np.gradient(*curve.get_xydata().T[::-1])[1:-1], abs=1e-3)
    assert "0.280471447, which he does not print" in words(result)


def test_a_check_can_fail():
    assert Check("", "0.73106, -2", (0.731059, -2.0)).agrees
    assert not Check("", "0.73106, -2", (0.731054, -2.0)).agrees
    assert not Check("", "0.73106, -2", (0.731059, -2.1)).agrees
    for kind, column in (("checks", "as printed"), ("claims", "should be")):
        shown = words(rp.book.Result("made-up", "", **{kind: [Check("a sum", "6.842", (6.843,))]}))
        assert column in shown and "6.842 6.843 NO" in shown and "Differs from the book: made-up" in shown


def test_the_perceptron_learns_all_but_xor_and_its_twin_agrees(perceptron):
    assert perceptron.checks[0].ours == pytest.approx((6.842, 3.1227), abs=1e-12)
    assert [trial.comparison.delta.status for trial in perceptron.trials] == ["converged"] * 5 + ["finished"]
    assert [trial.mark.text for trial in perceptron.trials[:5]] == ["4/4"] * 5
    assert max(trial.comparison.weight_gap for trial in perceptron.trials) < 1e-12
    assert {trial.comparison.delta.recipe.lr for trial in perceptron.trials} == {0.3}
    assert "XOR cannot be learned" in words(perceptron) and "not separable" in words(perceptron)
    assert "the book's two runs took 6 and 29" in words(perceptron)


def test_every_pass_over_and_is_drawn(perceptron):
    passes = perceptron.trials[0].comparison.delta.epochs
    titles = [ax.get_title() for ax in perceptron.figures["and-lines"].axes if ax.get_title()]
    assert passes > 5 and titles == [f"epoch {epoch}" for epoch in range(passes + 1)]


def test_the_tie_at_zero_fires_only_in_the_class_note():
    on_the_line = [[1.0, 0.0]]
    assert rp.Perceptron(2, convention="note").set([1, 1], 1)(on_the_line) == 1
    assert rp.Perceptron(2, convention="book").set([1, 1], -1)(on_the_line) == 0


def test_too_few_passes_are_a_failure_but_xor_never_is():
    result = rp.book.run("perceptron", epochs=1, lr=0.001, seeds=0)
    assert any("NOT learn: AND has" in failure for failure in result.failures)
    assert not any("XOR" in failure for failure in result.failures)


def test_the_chain_rule_is_the_same_three_ways():
    slopes = [float(slope) for _, slope in sheets(rp.book.run("worked"))[1].rows]
    assert slopes[0] > 0 and slopes == pytest.approx([slopes[0]] * 3, abs=1e-12)


def test_xor_follows_the_books_recipe():
    result = rp.book.run("xor", seed=3, epochs=25, seeds=0)
    x, y = rp.datasets.xor()
    net = rp.MLP([2, 4, 4, 1], init="book", seed=3, dtype=torch.float64)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.4)
    for row in [0, 1, 2, 3] * 25:
        optimizer.zero_grad()
        (0.5 * (y[row] - net(x[row])) ** 2).sum().backward()
        optimizer.step()
    flat = nn.utils.parameters_to_vector
    torch.testing.assert_close(flat(result.net.parameters()), flat(net.parameters()), rtol=0, atol=1e-12)
    both = result.trials[0].comparison
    assert [both.delta.loss, both.autograd.loss] == pytest.approx([(0.5 * (y - net(x)) ** 2).mean().item()] * 2)


@pytest.mark.parametrize("name", ["xor", "digits", "series"])
def test_a_run_that_fails_says_so_beside_the_rate_that_its_own_settings_give(name):
    result = rp.book.run(name, epochs=1, seeds=10)
    assert not result.learned
    assert "did NOT learn" in words(result) and "0.0% of 10 seeds" in words(result)
    assert "independent" not in words(result)
    assert result.trials[0].comparison.gradient_gap < 1e-10


@pytest.mark.parametrize(("name", "reference"), [("xor", 0.945), ("digits", 0.698)])
def test_the_books_own_settings_learn_as_often_as_another_implementation_does(name, reference):
    result = rp.book.run(name)
    [sweep] = result.sweeps
    rate = (sweep.table["accuracy"] == 1).mean()
    assert result.learned and rate == pytest.approx(
        reference, abs=3 * math.sqrt(2 * reference * (1 - reference) / 1000)
    )
    assert f"{rate:.1%} of 1,000 seeds" in words(result) and f"gave {reference:.1%} of 1,000" in words(result)
    x, _ = getattr(rp.datasets, name)()
    torch.testing.assert_close(sweep.net(0)(x), result.net(x), rtol=0, atol=1e-6)  # it is the same experiment


def test_the_books_own_settings_learn_the_series_more_often_than_not():
    result = rp.book.run("series")
    r2 = result.sweeps[0].table["r2"]
    assert result.learned and len(r2) == 32 and r2.median() > 0.78
    assert f"{r2.min():.2f} to {r2.max():.2f}, with a median of {r2.median():.2f}" in words(result)


def test_the_black_box_answers_in_its_own_units():
    result = rp.book.run("black-box", seeds=16)
    answers = result.net([[4, 5, 7, 8], [7, 2, 3, 6], [3, 7, 0, 1]])
    assert answers.round().tolist() == [[18, 32], [21, 54], [43, 19]]
    assert result.learned and float(re.search(r"([\d.]+)% of 16 seeds", words(result))[1]) > 50


def test_patience_beats_the_first_rise():
    [sheet] = sheets(rp.book.run("overfitting", seeds=0))
    first_rise, patience = ([float(cell.replace(",", "")) for cell in row[1:]] for row in sheet.rows)
    for waits, last, best, *_ in (first_rise, patience):
        assert last == min(best + waits, 10_000)
    assert first_rise[-1] < 0.3 < 0.6 < patience[-1]


def test_the_memorising_net_really_overfits():
    result = rp.book.run("memorising", seeds=8)
    to_the_end, early, wave = ([float(cell) for cell in row[2:]] for row in sheets(result)[0].rows)
    assert to_the_end[0] < early[0] / 10 and to_the_end[2] > early[2] > wave[2] == 0.08
    assert "It overfits" in words(result) and "100.0% of 8 seeds" in words(result)
    assert "does not overfit" in words(rp.book.run("memorising", epochs=100, seeds=0))


def test_the_diagnosis_is_judged_on_its_test_rows():
    result = rp.book.run("diagnosis", epochs=10, seeds=0)
    x, y = rp.datasets.breast_cancer().test
    right = ((result.net(x) > 0.5) == y).sum().item()
    assert result.trials[0].mark.text == f"{right}/143" and right > 0.85 * 143


def test_a_proben1_folder_adds_diabetes(tmp_path):
    counts = "".join(f"{part}_examples=10\n" for part in ("training", "validation", "test"))
    rows = ("0 " * 8 + "1 0\n" + "1 " * 8 + "0 1\n") * 15
    (tmp_path / "diabetes1.dt").write_text(f"bool_in=0\nreal_in=8\nbool_out=2\nreal_out=0\n{counts}{rows}")
    diagnosis, diabetes = rp.book.run_all(["diagnosis"], proben1=tmp_path, epochs=1, seeds=0)
    assert (diagnosis.name, diabetes.name, diabetes.net.sizes) == ("diagnosis", "diabetes", (8, 4, 2))
    assert diabetes.trials[0].mark.text.endswith("/10") and "24.10%" in words(diabetes)


def test_logs_and_figures_are_saved_and_a_second_run_keeps_apart(tmp_path):
    first, second = (rp.book.run("digits", epochs=3, seeds=0, log_dir=tmp_path) for _ in range(2))
    assert (first.log_dir.name, second.log_dir.name) == ("digits", "digits-2")
    assert sorted(path.name for path in first.log_dir.iterdir()) == ["autograd", "delta", "figures"]
    assert {path.stem for path in first.log_dir.glob("figures/*.png")} == {"losses", "network", "readings"}
    losses = EventAccumulator(str(first.log_dir / "autograd")).Reload().Scalars("running_loss")
    assert [event.value for event in losses] == pytest.approx(first.trials[0].comparison.autograd.losses)


def test_the_log_has_a_slider_through_the_epochs_in_which_the_net_learns(tmp_path):
    result = rp.book.run("xor", seeds=0, log_dir=tmp_path)
    runs = {path.parent.name for path in tmp_path.rglob("events.*")}
    assert runs == {"delta", "autograd"}
    frames = EventAccumulator(str(result.log_dir / "delta"), {"images": 0}).Reload().Images("2 Watch it learn/6 xor")
    assert len({frame.encoded_image_string for frame in frames}) == 10 and (frames[0].step, frames[-1].step) == (
        0,
        8000,
    )
    losses = result.trials[0].comparison.delta.losses
    assert sum(0.01 < losses[frame.step - 1] < 0.12 for frame in frames) >= 3


def test_a_notebook_shows_a_results_tables_and_figures():
    result = rp.book.run("minimum")
    page = result._repr_html_()
    assert page.count("<table>") == 5 + 2 and page.count("<img") == len(result.figures) == 5
    assert ">1569052965</td>" in page and ">as printed</th>" in page


def test_nothing_is_written_or_reseeded_unless_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = torch.get_rng_state()
    assert set(rp.book.run("steps").figures) == {"and-line", "and-plane", "xor-lines", "xor-network"}
    assert not list(tmp_path.iterdir()) and torch.equal(torch.get_rng_state(), state)


def test_ctrl_c_keeps_what_was_trained_and_skips_the_rest(monkeypatch):
    monkeypatch.setattr(Lesson, "_keep_snapshot", lambda _, run: run.epochs == 2 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(rp.Interrupted) as caught:
        next(rp.book.run_all(["xor", "digits"], epochs=50))
    result = caught.value.result
    assert result.interrupted and result.trials[0].comparison.delta.epochs == 2
    assert "Interrupted: xor" in words(result) and "NOT learn" not in words(result)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_book_runs_on_a_gpu(tmp_path):
    results = list(rp.book.run_all(device="cuda", epochs=1, log_dir=tmp_path))
    assert all(check.agrees for result in results for check in result.checks)
    assert max(trial.comparison.weight_gap for result in results for trial in result.trials) < 1e-9
