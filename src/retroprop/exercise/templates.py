"""The file that a student fills in."""

import re
from importlib.resources import files
from pathlib import Path

from retroprop.files import for_shell

STYLES = ("loops", "numpy", "torch")
FILE_NAME = "backprop.py"

_INTRODUCTION = '''"""Backpropagation by hand, in the notation of Moreno Parra's "Redes Neuronales, Parte 1".

{task}

    retroprop exercise check {file}
    retroprop exercise train {file}

Layers count from 1, the input layer, to L, the output layer. Neurons count from 0, as Python does,
so w[1][0][2] is the book's w_{{1,3}}^(1).

    w[k][j][i]  the weight from neuron j of layer k to neuron i of layer k + 1, for k = 1 … L − 1
    u[k][i]     the threshold of neuron i of layer k, for k = 2 … L; it is added to the neuron's sum s
    a[k]        the outputs of layer k; a[1] is the input
    delta[k]    δ = ∂E/∂s, for each neuron of layer k
    x, t        the inputs and the targets, with one row for each example
    alpha       the learning rate α

The error E is ½ Σ_i (t_i − a_i^(L))², and for several rows it is the mean of their errors.
"""

'''
_TO_DO = "Write parts 1 to 5, each in place of its `raise` line. Then check your work, and train with it:"
_DONE = "This is a model answer. You can check it, and train with it:"
# A part's instructions, and then its answer.
_PART = re.compile(r"^(( +)# Part (\d)\..*\n(?: +#.*\n)*)((?:.*\n)*?) +# End of the answer\.\n", re.MULTILINE)


def check_style(style: object) -> None:
    if style not in STYLES:
        raise ValueError(f"the style is one of {', '.join(STYLES)}, not {style!r}")


def template(style: str = "loops", *, solved: bool = False, name: str = FILE_NAME) -> str:
    """The exercise as Python source, for plain "loops", "numpy" or "torch". `name` is its file's."""
    check_style(style)
    solution = files("retroprop.exercise.solutions").joinpath(f"with_{style}.py").read_text("utf-8")
    body = _PART.sub(r"\1\4" if solved else r'\1\2raise NotImplementedError("part \3")\n', solution)
    in_docstring = for_shell(name).replace("\\", "\\\\").replace('"', '\\"')
    return _INTRODUCTION.format(task=_DONE if solved else _TO_DO, file=in_docstring) + body


def write(path: str | Path = FILE_NAME, style: str = "loops", *, solved: bool = False) -> Path:
    """Writes the exercise to a new file. It never replaces one, which may hold a student's work."""
    path = Path(path).expanduser()
    if path.suffix != ".py":
        raise ValueError(f"the exercise is a Python file, so its name ends in .py, unlike {str(path)!r}")
    source = template(style, solved=solved, name=path.name)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(source)
    except FileExistsError:
        raise FileExistsError(f"{path} exists already, and may hold your work; choose another name") from None
    return path
