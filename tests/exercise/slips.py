"""Slips as a student would make them: edits to the solved exercise, for loops and for matrices."""

import retroprop as rp

_EARLY_LOOPS = """\
                for i in range(n[k + 1]):
                    w[k][j][i] -= alpha * a[k][j] * delta[k + 1][i] / len(x)
                    error +="""
_EARLY_MATRIX = "        w[k] = w[k] - alpha * a[k].T @ delta[k + 1] / len(x)\n        delta[k] = ("
_ROW_BY_ROW = """
batch_step = learn


def learn(w, u, x, t, alpha):
    for row in range(len(x)):
        w, u = batch_step(w, u, x[row : row + 1], t[row : row + 1], alpha)
    return w, u
"""

# Each has the diagnosis, words of its text, and the edits in pairs of (old, new): for loops, then for matrices.
SLIPS = {
    "target first": (
        "reversed sign",
        "every parameter",
        ("(a[L][i] - target[i])", "(target[i] - a[L][i])"),
        ("(a[L] - t)", "(t - a[L])"),
    ),
    "thresholds climb": (
        "reversed sign",
        "u^(2), u^(3), u^(4)",
        ("u[k + 1][i] -=", "u[k + 1][i] +="),
        ("] - alpha * du", "] + alpha * du"),
    ),
    "hidden sign": (
        "reversed sign",
        "w^(2), u^(3).",
        ("error +=", "error -="),
        ("= (delta[k + 1] @", "= -(delta[k + 1] @"),
    ),
    "sum": ("sum for a mean", "every parameter are 5 times", (" / len(x)", ""), (" / len(x)", "")),
    "sum of thresholds": (
        "sum for a mean",
        "of u^(2), u^(3), u^(4) are 5 times",
        ("+= delta[k + 1][i] / len(x)", "+= delta[k + 1][i]"),
        ("=0) / len(x)", "=0)"),
    ),
    "no output slope": ("forgotten slope", "output layer", (" * slope(a[L][i])", ""), (" * slope(a[L])", "")),
    "no hidden slope": ("forgotten slope", "hidden layers", (" * slope(a[k][j])", ""), (" * slope(a[k])", "")),
    "no slope at all": ("forgotten slope", "hidden layers", ("a * (1 - a)", "1"), ("a * (1 - a)", "1")),
    "sigmoid twice": (
        "misplaced slope",
        "twice",
        ("a * (1 - a)", "f(a) * (1 - f(a))"),
        ("a * (1 - a)", "f(a) * (1 - f(a))"),
    ),
    "transposed back": ("transposed matrix", "goes back", ("+= w[k][j][i] *", "+= w[k][i][j] *"), ("w[k].T", "w[k]")),
    "transposed slopes": (
        "transposed matrix",
        "w^(1), w^(2), w^(3) are transposed",
        ("dw[k][j][i] +=", "dw[k][i][j] +="),
        ("a[k].T @ delta[k + 1]", "delta[k + 1].T @ a[k]"),
    ),
    "transposed forward": (
        "transposed matrix",
        "forward",
        ("w[k - 1][j][i]", "w[k - 1][i][j]"),
        ("@ w[k - 1]", "@ w[k - 1].T"),
    ),
    "torch's layout": (
        "transposed matrix",
        "forward",
        ("[j][i]", "[i][j]"),
        ("@ w[k - 1]", "@ w[k - 1].T", "w[k].T", "w[k]", "a[k].T @ delta[k + 1]", "delta[k + 1].T @ a[k]"),
    ),
    "no transposition": ("transposed matrix", "square", None, ("a[k].T @", "a[k] @")),
    "factors swapped": ("transposed matrix", "square", None, ("delta[k + 1] @ w[k].T", "w[k] @ delta[k + 1]")),
    "inner product": ("transposed matrix", "one number", None, ("a[k].T @ delta[k + 1]", "a[k] @ delta[k + 1].T")),
    "too early": (
        "updated too early",
        "already updated",
        (
            *("                for i in range(n[k + 1]):\n                    error +=", _EARLY_LOOPS),
            *("alpha * dw[k][j][i]", "alpha * dw[k][j][i] * (k == 1)"),
        ),
        ("        delta[k] = (", _EARLY_MATRIX, "alpha * dw[k]", "alpha * dw[k] * (k == 1)"),
    ),
    "row by row": (
        "updated too early",
        "after each row",
        *[("    return w, u\n", f"    return w, u\n{_ROW_BY_ROW}")] * 2,
    ),
    "no return": ("missing return", "None", *[("    return w, u\n", "")] * 2),
    "no return in slope": ("missing return", "in slope,", *[("return a * (1 - a)", "a * (1 - a)")] * 2),
    "no return in forward": ("missing return", "in forward,", *[("    return a\n", "")] * 2),
    "no rate": ("forgotten rate", "2.5 times", *[("alpha * ", "")] * 2),
    "thresholds stay": ("left out", "u^(2), u^(3), u^(4)", *[("alpha * du", "0 * du")] * 2),
    "outputs from above": (
        "wrong layer",
        "a^(k+1)",
        ("+= a[k][j] *", "+= a[k + 1][j] *"),
        ("a[k].T @", "a[k + 1].T @"),
    ),
    "slope from above": ("wrong layer", "next layer", *[("slope(a[k]", "slope(a[k + 1]")] * 2),
    "no threshold": ("forgotten threshold", "out of the sum", ("s = u[k][i]", "s = 0"), ("f(u[k] + ", "f(")),
    "one path": ("one path only", "+=", ("error +=", "error ="), None),
    "last row": ("one row only", "last row", ("][i] += ", "][i] = "), None),
    "first row": ("one row only", "first row", ("\n\n    # Part 5", "\n        break\n\n    # Part 5"), None),
}


def edits_of(slip, style):
    return SLIPS[slip][2 if style == "loops" else 3]


def edited(style, *edits):
    """The solved exercise, with each old text replaced by the new one that follows it."""
    source = rp.exercise.template(style, solved=True)
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    return source
