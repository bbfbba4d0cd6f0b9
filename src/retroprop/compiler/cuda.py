"""The GPU's machine: it writes Python source for numba-cuda, in which each member has one thread."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from retroprop.compiler.values import COMPARISONS, FLOATS, INDEX, Array, Index, Machine, Value, Variable

_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "floordiv": "//",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shr": ">>",
}
_TEMPLATES = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in (_SYMBOLS | COMPARISONS).items()},
    "neg": "-{}",
    "abs": "abs({})",
    "not": "not {}",
    "muladd": "{} * {} + {}",
    "where": "{1} if {0} else {2}",
}
_ROUNDINGS = ("rint", "floor", "ceil", "trunc")


class CudaMachine(Machine):
    def __init__(self, real: str, lanes: int = 1) -> None:
        self.real, self.lanes = real, lanes
        self.lines: list[str] = []
        self._indent, self._names = 1, 0

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def _write(self, line: str) -> None:
        self.lines.append("    " * self._indent + line)

    def _let(self, expression: str) -> str:
        self._write(f"{(name := self._name())} = {expression}")
        return name

    @contextmanager
    def _block(self, opening: str) -> Iterator[None]:
        self._write(opening)
        self._indent += 1
        self._write("pass")
        yield
        self._indent -= 1

    def constant(self, number: Any, kind: str, width: int) -> Value:
        if kind not in FLOATS:
            return Value(self, f"({bool(number) if kind == 'bool' else int(number)})", kind)
        # Without the cast, a literal would widen float32 to float64.
        return Value(self, f"{kind}({float(number)!r})", kind)

    def instruction(self, name: str, operands: list[Value]) -> Any:
        handles = [value.handle for value in operands]
        if name in _TEMPLATES:
            text = _TEMPLATES[name].format(*handles)
            wraps = operands[0].kind == "int32" and name in ("add", "sub", "mul", "neg")  # numba would widen it
            return self._let(f"int32({text})" if wraps else text)
        if name in _ROUNDINGS:
            return self._let(f"{operands[0].kind}({name}(float64({handles[0]})))")
        return self._let(f"{operands[0].kind}(math.{name}({', '.join(handles)}))")

    def function(self, name: str, x: Value) -> Value:
        return 1 / (1 + self.apply("exp", -x)) if name == "sigmoid" else self.apply(name, x)

    def cast(self, value: Value, kind: str) -> Value:
        return value != 0 if kind == "bool" else Value(self, self._let(f"{kind}({value.handle})"), kind)

    def load(self, array: Array, offset: Index, width: int) -> Value:
        return Value(self, self._let(f"{array.handle}[{self.fit(offset.value(), INDEX).handle}]"), array.kind)

    def store(self, array: Array, offset: Index, value: Value) -> None:
        self._write(f"{array.handle}[{self.fit(offset.value(), INDEX).handle}] = {value.handle}")

    def declare(self, kind: str, width: int) -> Any:
        return self._name()

    def read(self, variable: Variable) -> Value:
        return Value(self, self._let(variable.handle), variable.kind)

    def assign(self, variable: Variable, value: Value) -> None:
        self._write(f"{variable.handle} = {value.handle}")

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self._block("while True:"):
            with self.when(~condition()):
                self._write("break")
            yield

    def when(self, condition: Value) -> AbstractContextManager:
        return self._block(f"if {self.fit(condition, 'bool').handle}:")

    def integer(self, name: str) -> Value:
        return Value(self, name, INDEX)

    def array(self, name: str, kind: str) -> Array:
        return Array(self, name, kind)

    def members_array(self, name: str, kind: str, block: Any, entries: Any) -> Array:
        # Neighbouring threads read neighbouring addresses.
        return Array(self, name, kind, 1, self.lanes, Index.of(self.integer("lane"))).after(block * entries)

    def local(self, kind: str, entries: int, lanes: int) -> Array:
        array = Array(self, self._let(f"cuda.local.array({entries}, {kind})"), kind)
        for index in self.each(entries, unroll=entries <= 64):
            array.store(index, 0)
        return array

    def own_lanes(self) -> Sequence[Any]:
        return [self.integer("lane")]

    def blocks(self) -> Iterator[Any]:
        self._write(f"block, lane = cuda.grid(1) // {self.lanes}, cuda.grid(1) % {self.lanes}")
        with self.when(self.integer("block") < self.integer("blocks")):
            yield self.integer("block")

    def python_function(self, arguments: Sequence[str]) -> Callable:
        """The kernel, ready for `cuda.jit`."""
        from numba import config, cuda

        names: dict[str, Any] = {"cuda": cuda, "math": math, "inf": math.inf, "nan": math.nan}
        names |= {kind: getattr(np, kind) for kind in ("float32", "float64", "int32", "int64")}
        if config.ENABLE_CUDASIM:  # type: ignore[attr-defined]
            # The simulator runs Python's math, which raises where a GPU returns NaN or infinity.
            names["math"] = SimpleNamespace(**vars(math) | {n: f for n, f in vars(np).items() if n in vars(math)})
            names |= {name: getattr(np, name) for name in _ROUNDINGS}
        else:  # math's own roundings return whole numbers
            from numba.cuda import libdevice

            names |= {name: getattr(libdevice, name) for name in _ROUNDINGS}
        exec("\n".join([f"def kernel({', '.join(arguments)}):", *self.lines]), names)
        return names["kernel"]
