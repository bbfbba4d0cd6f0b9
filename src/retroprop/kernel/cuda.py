"""The GPU's machine: it writes Python source for numba-cuda, in which one thread trains one net."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from retroprop.kernel.values import COMPARISONS, FLOATS, INDEX, Array, Machine, Value, Variable

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "and": "&", "or": "|"}
_TEMPLATES = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in (_SYMBOLS | COMPARISONS).items()},
    "neg": "-{}",
    "abs": "abs({})",
    "not": "not {}",
    "muladd": "{} * {} + {}",
    "where": "{1} if {0} else {2}",
}


class CudaMachine(Machine):
    """The source needs `cuda`, `math`, `inf`, `nan` and the names of the kinds in its module."""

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
            return self._let(_TEMPLATES[name].format(*handles))
        return self._let(f"{operands[0].kind}(math.{name}({', '.join(handles)}))")

    def function(self, name: str, x: Value) -> Value:
        return 1 / (1 + self.apply("exp", -x)) if name == "sigmoid" else self.apply(name, x)

    def cast(self, value: Value, kind: str) -> Value:
        return value != 0 if kind == "bool" else Value(self, self._let(f"{kind}({value.handle})"), kind)

    def load(self, array: Array, offset: Any, width: int) -> Value:
        return Value(self, self._let(f"{array.handle}[{self.fit(offset, INDEX).handle}]"), array.kind)

    def store(self, array: Array, offset: Any, value: Value) -> None:
        self._write(f"{array.handle}[{self.fit(offset, INDEX).handle}] = {value.handle}")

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
        return Array(self, name, kind, 1, self.lanes, self.integer("lane")).after(block * entries)

    def local(self, kind: str, entries: int, lanes: int) -> Array:
        array = Array(self, self._let(f"cuda.local.array({entries}, {kind})"), kind)
        for index in self.each(entries, unroll=entries <= 64):
            array.store(index, 0)
        return array

    def blocks(self) -> Iterator[Any]:
        self._write(f"block, lane = cuda.grid(1) // {self.lanes}, cuda.grid(1) % {self.lanes}")
        with self.when(self.integer("block") < self.integer("blocks")):
            yield self.integer("block")
