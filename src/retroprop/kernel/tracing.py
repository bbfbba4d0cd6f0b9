"""Turns a formula in torch operations into straight-line steps that the kernel can replay."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from torch import Tensor, fx

from retroprop.kernel.cuda import CudaMachine
from retroprop.kernel.operations import OPERATIONS, REDUCTIONS
from retroprop.kernel.values import Machine


class NotCompilable(Exception):
    """The kernel cannot do this; the message says what."""


class Result(NamedTuple):
    """The result of an earlier step. The formula's inputs are its first steps."""

    step: int


class Step(NamedTuple):
    operation: str
    arguments: tuple = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    @property
    def sources(self) -> list[int]:
        operands = (*self.arguments, *(value for _, value in self.keywords))
        return [operand.step for operand in operands if isinstance(operand, Result)]


@dataclass(frozen=True)
class Formula:
    """Equal formulas compute the same thing, constants included, so a formula can key the kernel cache."""

    steps: tuple[Step, ...]
    results: tuple

    @cached_property
    def reductions(self) -> list[int]:
        return [number for number, step in enumerate(self.steps) if step.operation in REDUCTIONS]

    def reads(self, input_number: int) -> bool:
        return Result(input_number) in self.results or any(input_number in step.sources for step in self.steps)

    def evaluate(self, machine: Machine, wanted: Any, known: dict[int, Any]) -> Any:
        """The value of a result. `known` holds the inputs and reductions by step, and gains the other steps."""
        if not isinstance(wanted, Result):
            return wanted
        if wanted.step not in known:
            step = self.steps[wanted.step]
            arguments = [self.evaluate(machine, argument, known) for argument in step.arguments]
            keywords = {name: self.evaluate(machine, value, known) for name, value in step.keywords}
            known[wanted.step] = OPERATIONS[step.operation](*arguments, **keywords)
        return known[wanted.step]

    def __call__(self, machine: Machine, known: dict[int, Any]) -> list[Any]:
        values = [self.evaluate(machine, result, known) for result in self.results]
        return [machine.fit(value, machine.real, getattr(value, "width", 1)) for value in values]

    def hoist(self, machine: Machine, known: dict[int, Any]) -> dict[int, Any]:
        """Evaluates, once, all the steps that need no more than these inputs."""
        for number, step in enumerate(self.steps):
            if step.sources and all(source in known for source in step.sources):
                self.evaluate(machine, Result(number), known)
        return known


class _Proxy(fx.Proxy):
    __array_ufunc__ = None  # so that a numpy constant, as in np.sqrt(2) * s, leaves the product to the proxy


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Unlike fx.symbolic_trace, it patches nothing in torch, so threads can trace side by side."""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, value: Any) -> Any:
        is_number = (isinstance(value, Tensor) and value.numel() == 1) or type(value).__module__ == "numpy"
        return super().create_arg(value.item() if is_number else value)


def trace(function: Callable[..., Sequence], inputs: int, what: str, by_rows: bool = False) -> Formula:
    """Records `function` of this many tensors. Only a formula `by_rows` may reduce along a row."""
    graph = fx.Graph()
    tracer = _Tracer(graph)
    try:
        results = function(*(tracer.proxy(graph.placeholder(f"input{k}")) for k in range(inputs)))
        formula = _straighten(graph, [tracer.create_arg(result) for result in results])
        if formula.reductions and not by_rows:
            raise NotCompilable("it mixes a layer's values")
        _rehearse(formula)
    except Exception as error:  # a user's formula may fail on a stand-in tensor in any way
        reason = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise NotCompilable(f"the kernel cannot compile {what}: {reason}") from error
    return formula


def _straighten(graph: fx.Graph, results: list) -> Formula:
    steps: list[Step] = []
    found: dict[fx.Node, Any] = {}

    def add(operation: str, *arguments: Any, **keywords: Any) -> Result:
        steps.append(Step(operation, arguments, tuple(keywords.items())))
        return Result(len(steps) - 1)

    def resolve(value: Any) -> Any:
        if isinstance(value, float) and math.isnan(value):
            return math.nan  # one object, since NaN equals only itself, and only by identity
        return found[value] if isinstance(value, fx.Node) else value

    for node in graph.nodes:
        name = node.target if isinstance(node.target, str) else node.target.__name__
        arguments = [resolve(argument) for argument in node.args]
        keywords = {key: resolve(value) for key, value in node.kwargs.items()}
        if node.op == "placeholder":
            found[node] = add("input")
        elif name == "getattr" and arguments[1] in ("dtype", "device"):
            found[node] = None
        elif name in ("softmax", "log_softmax", "logsumexp", *REDUCTIONS):
            found[node] = _row_operation(add, name, *arguments, **keywords)
        elif name == "where" and node.op == "call_method":
            found[node] = add(name, arguments[1], arguments[0], *arguments[2:], **keywords)
        elif name in OPERATIONS and (node.op == "call_method" or _is_torch_or_python(node.target)):
            found[node] = add(name, *arguments, **keywords)
        else:
            raise NotCompilable(f"it has no version of {arguments[1] if name == 'getattr' else name}()")
    return Formula(tuple(steps), tuple(map(resolve, results)))


def _is_torch_or_python(function: Any) -> bool:
    return (function.__module__ or "torch").split(".")[0] in ("torch", "_operator")


def _row_operation(
    add: Callable[..., Result], name: str, x: Result, dim: Any = None, keepdim: bool = False, **_: Any
) -> Result:
    if dim != -1 or not (keepdim or name.endswith("softmax")):
        raise NotCompilable(f"it takes {name}() only along dim=-1, keeping that dimension")
    if name in REDUCTIONS:
        return add(name, x)
    top = add("amax", x)
    shifted = add("sub", x, top)
    exponential = add("exp", shifted)
    total = add("sum", exponential)
    if name == "softmax":
        return add("mul", exponential, add("reciprocal", total))
    return add("add", top, add("log", total)) if name == "logsumexp" else add("sub", shifted, add("log", total))


@lru_cache(maxsize=256)
def _rehearse(formula: Formula) -> None:
    """Replays the formula on a spare machine, so that a bad argument shows before any compiling."""
    machine = CudaMachine("float64")
    given = [n for n, step in enumerate(formula.steps) if step.operation in ("input", *REDUCTIONS)]
    formula(machine, formula.hoist(machine, {n: machine.constant(0, machine.real, 1) for n in given}))
