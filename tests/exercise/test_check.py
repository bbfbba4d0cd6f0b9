import re
from itertools import combinations

import pytest
import torch

import retroprop as rp
from retroprop.exercise.templates import STYLES
from tests.exercise.slips import SLIPS, edited, edits_of


@pytest.fixture
def check(tmp_path):
    def run(source):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source, "utf-8")
        return rp.exercise.check(path)

    return run


def words(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize("style", STYLES)
def test_a_template_passes_once_its_five_parts_are_written(check, style):
    source, solved = rp.exercise.template(style), rp.exercise.template(style, solved=True)
    assert "1 - a" not in source and "delta[L]" not in source and "End of" not in source + solved
    answers = re.findall(r"# Part \d.*\n(?: +#.*\n)*((?:.+\n)+)", solved)
    for part in (2, 1, 3, 4, 5):  # in the order that they are reached
        report = check(source)
        assert (report.ok, report.passed, report.slips) == (False, 0, ("unfinished",))
        assert f"part {part} is not written yet" in words(report)
        source = re.sub(rf' +raise NotImplementedError\("part {part}"\)\n', answers[part - 1], source)
    report = check(source)
    assert (report.ok, report.passed, report.slips) == (True, 7, ())


@pytest.mark.parametrize(("slip", "style"), [(s, style) for s in SLIPS for style in STYLES if edits_of(s, style)])
def test_a_slip_gets_its_own_diagnosis_and_no_other(check, slip, style):
    report, (name, text, *_) = check(edited(style, *edits_of(slip, style))), SLIPS[slip]
    assert (report.ok, report.slips) == (False, (name,))
    assert text in " ".join(diagnosis.text for diagnosis in report.diagnoses)


@pytest.mark.parametrize(
    "slips", list(combinations(["target first", "no output slope", "transposed back", "too early", "no rate"], 2))
)
def test_two_slips_at_once(check, slips):
    report = check(edited("numpy", *(edit for slip in slips for edit in edits_of(slip, "numpy"))))
    assert set(report.slips) == {SLIPS[slip][0] for slip in slips}


@pytest.mark.parametrize(
    ("style", "edits", "hint"),
    [
        ("numpy", ("a * (1 - a)", "1 - a * a"), "at the output already"),
        ("torch", ("w[k].T)", "w[k].T.abs())"), "down to δ^(4). Look at how δ^(3) comes"),
        ("numpy", ("a[k].T @", "(a[k] ** 2).T @"), "so δ^(4) is. Look at ∂E/∂w_{j,i}^(3)"),
        ("numpy", ("delta[k + 1].sum(", "(delta[k + 1] * a[k + 1]).sum("), "Look at ∂E/∂u_i^(4)"),
        (
            "loops",
            ("range(n[k + 1]):\n                    error", "range(n[k]):\n                    error"),
            "mixed up",
        ),
        ("loops", ("L = len(w) + 1", "L = 4"), "It works for four layers"),
        ("numpy", (".sum(axis=0) / len(x)", ".max(axis=0)"), "how the rows are put together"),
        ("torch", ("return w, u", "return {k: w[k].float() for k in w}, u"), "float32"),
        ("numpy", (".sum(axis=0)", ""), "a u[2] of shape (1, 3), not (3,)"),
        ("numpy", ("return w, u", "return w"), "must return two things"),
        ("loops", ("return w, u", "return u, w"), "no numbers for w[1]"),
        (
            "loops",
            ("target[i]", "targets[i]"),
            "in learn, `delta[L][i] = (a[L][i] - targets[i]) * slope(a[L][i])`: Name",
        ),
        ("numpy", ("a * (1 - a)", "a * np.nan"), "nan"),
    ],
)
def test_any_other_slip_gets_a_hint_and_no_diagnosis(check, style, edits, hint):
    report = check(edited(style, *edits))
    assert (report.ok, report.slips) == (False, ())
    assert hint in words(report)


@pytest.mark.parametrize(
    "edits",
    [
        ("(a[L] - t)", "(t - a[L])", "] - alpha", "] + alpha"),  # the book's error, expected − real
        ("w[k] = w[k] - ", "w[k] -= ", "    return w, u", "    x *= 0\n    t *= 0\n    return [w, u]"),
        ("return w, u", "return [None, *w.values()], [None, None, *(part.tolist() for part in u.values())]"),
    ],
)
@pytest.mark.parametrize("style", ["numpy", "torch"])
def test_other_right_answers_pass(check, style, edits):
    assert check(edited(style, *edits)).ok


def test_the_table_has_the_students_indices_beside_the_books(check):
    text = str(check(edited("loops", *edits_of("no hidden slope", "loops"))))
    rows = re.findall(r"w\[(\d)\]\[(\d)\]\[(\d)\] +w_\{(\d),(\d)\}\^\((\d)\) +(\w+)", text)
    assert [row[-1] for row in rows] == ["fail", "fail", "pass"] and "delta" not in text
    assert all((k, int(j) + 1, int(i) + 1) == (layer, int(J), int(I)) for k, j, i, J, I, layer, _ in rows)  # noqa: E741
    assert max(map(len, text.splitlines())) <= 80


def test_a_function_from_a_notebook():
    cell = {}
    exec(edited("torch", 'STYLE = "torch"', ""), cell)
    with pytest.raises(ValueError, match="set STYLE"):
        rp.exercise.check(cell["learn"])
    with torch.inference_mode():
        report = rp.exercise.check(cell["learn"], "torch")
    assert report.ok and all(tag in report._repr_html_() for tag in ("<table>", "<img"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def learn(:", r"line 1: SyntaxError"),
        ("\nimport no_such_module", r"line 2: ModuleNotFoundError"),
        ("x = 1", "does not define learn"),
        ("def learn(w, u): ...", r"function of \(w, u, x, t, alpha\)"),
        ("STYLE = 'jax'\ndef learn(w, u, x, t, alpha): ...", "one of loops, numpy, torch"),
    ],
)
def test_a_file_that_is_no_exercise(check, source, cause):
    with pytest.raises(ValueError, match=cause):
        check(source)
