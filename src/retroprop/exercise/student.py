"""A student's `learn` function, called with a net's weights in the book's layout."""

import runpy
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from retroprop.exercise.templates import check_style
from retroprop.formulas.catalogue import takes
from retroprop.networks.inputs import widened
from retroprop.networks.notation import layer_number

Work = str | Path | Callable[..., Any]

# Each makes a copy, so the student may change whatever they are given.
_IN_STYLE: dict[str, Callable[[Tensor], Any]] = {
    "loops": lambda values: values.tolist(),
    "numpy": lambda values: values.cpu().numpy().copy(),
    "torch": lambda values: values.clone(memory_format=torch.contiguous_format),
}


class StudentError(ValueError):
    """The student's code raised the error that is this one's cause, or it returned something else than w and u."""


class NothingReturned(StudentError):
    pass


@dataclass(frozen=True)
class Student:
    learn: Callable[..., Any]
    style: str

    @classmethod
    def of(cls, work: Work, style: str | None = None) -> "Student":
        """`work` is the function, or a file to run that defines it. The style defaults to STYLE beside it."""
        learn = work if callable(work) else _learn_in(Path(work).expanduser())
        if not takes(learn, 5):
            raise ValueError("learn must be a function of (w, u, x, t, alpha)")
        style = style or getattr(learn, "__globals__", {}).get("STYLE")
        if style is None:
            raise ValueError('say what learn takes: set STYLE = "loops", "numpy" or "torch" beside it')
        check_style(style)
        return cls(learn, style)

    @torch.no_grad()
    def slopes(self, parameters: Sequence[Tensor], x: Tensor, t: Tensor, alpha: float) -> list[Tensor]:
        """The gradient that the student's step follows. It and the parameters are in torch's order and layout."""
        # In float32, the difference between the old weights and the new would lose most of its digits.
        before = list(map(widened, parameters))
        after = self._step(before, widened(x), widened(t), alpha)
        return [(old - new) / alpha for old, new in zip(before, after, strict=True)]

    def _step(self, parameters: Sequence[Tensor], x: Tensor, t: Tensor, alpha: float) -> list[Tensor]:
        given, layers = _IN_STYLE[self.style], range(2, layer_number(len(parameters) // 2))
        w = {k - 1: given(weight.detach().T) for k, weight in zip(layers, parameters[::2], strict=True)}
        u = {k: given(bias.detach()) for k, bias in zip(layers, parameters[1::2], strict=True)}
        try:
            answer = self.learn(w, u, given(x), given(t), alpha)
        except Exception as error:
            raise StudentError(_located(error, getattr(self.learn, "__globals__", None))) from error
        if answer is None:
            raise NothingReturned("learn returns None, and must end with `return w, u`")
        if not (isinstance(answer, tuple | list) and len(answer) == 2):
            raise StudentError("learn must return two things: end it with `return w, u`")
        after = []
        for k, weight, bias in zip(layers, parameters[::2], parameters[1::2], strict=True):
            after += [_returned(answer[0], "w", k - 1, weight.T).T, _returned(answer[1], "u", k, bias)]
        return after


def _learn_in(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {str(path)!r}; `retroprop exercise` writes one")
    try:
        defined = runpy.run_path(str(path))
    except SyntaxError as error:
        raise ValueError(f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}") from error
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise ValueError(f"{where}: {type(error).__name__}: {error}") from error
    if "learn" not in defined:
        raise ValueError(f"{path} does not define learn(w, u, x, t, alpha)")
    return defined["learn"]


def _located(error: Exception, own_globals: dict | None) -> str:
    """The error, with the last line of the student's own that it passed through."""
    own = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is own_globals]
    what = f"{type(error).__name__}: {error}"
    if not own:
        return what
    [last] = traceback.StackSummary.extract(iter(own[-1:]))
    where = f"line {last.lineno}, in {last.name}"
    return f"{where}: {error} is not written yet" if is_unwritten(error) else f"{where}, `{last.line}`: {what}"


def is_unwritten(error: BaseException | None) -> bool:
    """Whether a template's own `raise` line raised it."""
    return isinstance(error, NotImplementedError) and str(error).startswith("part ")


def _returned(by_layer: Any, letter: str, k: int, like: Tensor) -> Tensor:
    try:
        values = torch.as_tensor(by_layer[k], dtype=like.dtype, device=like.device)
    except (LookupError, TypeError, ValueError, RuntimeError):
        raise StudentError(f"learn must return w and then u, but it gives no numbers for {letter}[{k}]") from None
    if values.shape != like.shape:
        raise StudentError(f"learn returns a {letter}[{k}] of shape {tuple(values.shape)}, not {tuple(like.shape)}")
    return values
