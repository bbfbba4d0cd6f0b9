"""Stand-ins for the numbers that a kernel will compute.

The kernel's modules are ordinary Python that runs once, when a kernel is built. Arithmetic on a `Value`
does not compute: it tells a `Machine` to write that instruction. So layer sizes, formulas and options
cost nothing at run time, and one source serves the CPU's vector lanes and a GPU's threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

FLOATS = ("float32", "float64")
INDEX = "int64"
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def _operator(name: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        return self.machine.apply(name, *((other, self) if reflected else (self, other)))

    return method


class Value:
    """`width` numbers of one `kind`, side by side. A width of 1 spreads to fit its partner."""

    def __init__(self, machine: "Machine", handle: Any, kind: str, width: int = 1) -> None:
        self.machine, self.handle, self.kind, self.width = machine, handle, kind, width
        self.factors: tuple[Value, Value] | None = None  # set on a product, so that a sum can fuse with it

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __floordiv__, __lshift__, __rshift__ = map(_operator, ("floordiv", "shl", "shr"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return self.machine.apply("neg", self)

    def __abs__(self) -> "Value":
        return self.machine.apply("abs", self)

    def __invert__(self) -> "Value":
        return self.machine.apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known while the kernel is built; use where() or when()")

    def to(self, kind: str) -> "Value":
        return self if kind == self.kind else self.machine.cast(self, kind)


def where(condition: Any, yes: Any, no: Any) -> Any:
    if not isinstance(condition, Value):
        return yes if condition else no
    return condition.machine.where(condition, yes, no)


def smaller(a: Any, b: Any) -> Any:
    """The smaller of two. If `a` is NaN, so is the result."""
    return where(b < a, b, a)


def larger(a: Any, b: Any) -> Any:
    return where(b > a, b, a)


@dataclass(frozen=True)
class Array:
    """Entries in memory, `pitch` numbers apart. An entry is `lanes` numbers: one for each net of a block."""

    machine: "Machine"
    handle: Any
    kind: str
    lanes: int = 1
    pitch: int = 1
    start: Any = 0

    def load(self, index: Any, count: int = 1) -> Value:
        return self.machine.load(self, self.start + index * self.pitch, count * self.lanes)

    def store(self, index: Any, value: Any, count: int = 1) -> None:
        value = self.machine.fit(value, self.kind, count * self.lanes)
        self.machine.store(self, self.start + index * self.pitch, value)

    def after(self, entries: Any) -> "Array":
        return replace(self, start=self.start + entries * self.pitch)


class Variable:
    """A value that changes inside a loop or a branch."""

    def __init__(self, initial: Value) -> None:
        self.machine, self.kind, self.width = initial.machine, initial.kind, initial.width
        self.handle = self.machine.declare(self.kind, self.width)
        self.value = initial

    @property
    def value(self) -> Value:
        return self.machine.read(self)

    @value.setter
    def value(self, new: Any) -> None:
        self.machine.assign(self, self.machine.fit(new, self.kind, self.width))


class Machine(ABC):
    """Writes a kernel's instructions. `real` is the kind of the net's numbers."""

    real: str

    def apply(self, name: str, *operands: Any) -> Value:
        if name == "mul" and isinstance(operands[0], float) and operands[0] == 1 and operands[1].kind in FLOATS:
            return operands[1]
        kind, width = self._common(operands)
        if kind == "bool" and name not in ("and", "or", "not", "eq", "ne"):
            kind = self.real
        if name == "div" and kind not in FLOATS:
            kind = self.real
        values = [self.fit(operand, kind, width) for operand in operands]
        if name in ("add", "sub") and any(value.factors for value in values):
            return self._fused(name, *values)
        result = Value(self, self.instruction(name, values), "bool" if name in COMPARISONS else kind, width)
        if name == "mul" and kind in FLOATS:
            result.factors = (values[0], values[1])
        return result

    def _fused(self, name: str, a: Value, b: Value) -> Value:
        # Fusing here, and not at the compiler's whim, gives every lane and every tile the same rounding.
        if b.factors:
            return self.apply("muladd", -b.factors[0] if name == "sub" else b.factors[0], b.factors[1], a)
        assert a.factors
        return self.apply("muladd", *a.factors, -b if name == "sub" else b)

    def where(self, condition: Value, yes: Any, no: Any) -> Value:
        kind, width = self._common((yes, no))
        width = max(width, condition.width)
        values = [self.fit(condition, "bool", width), self.fit(yes, kind, width), self.fit(no, kind, width)]
        return Value(self, self.instruction("where", values), kind, width)

    def _common(self, operands: tuple) -> tuple[str, int]:
        values = [operand for operand in operands if isinstance(operand, Value)]
        kinds = {value.kind for value in values}
        if any(type(operand) in (int, float) for operand in operands) and kinds <= {"bool"}:
            kinds = {self.real}
        kind = next((k for k in ("float64", "float32", "int64", "int32") if k in kinds), "bool")
        return kind, max((value.width for value in values), default=1)

    def fit(self, value: Any, kind: str, width: int = 1) -> Value:
        """A Python number or a value, as `width` numbers of this kind."""
        if not isinstance(value, Value):
            return self.constant(value, kind, width)
        value = value.to(kind)
        return value if value.width == width else self.spread(value, width)

    def zero(self, width: int, kind: str | None = None) -> Variable:
        return Variable(self.constant(0, kind or self.real, width))

    def each(self, count: Any, unroll: bool = False) -> Iterator[Any]:
        """Like range(count), written out in full when asked or when there is one turn at most."""
        if isinstance(count, int) and (unroll or count <= 1):
            return iter(range(count))
        return self.loop(0, count)

    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        index = Variable(self.fit(start, INDEX))
        for _ in self.repeat(lambda: index.value < stop):
            yield (turn := index.value)
            index.value = turn + step

    @abstractmethod
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop: use it in a `for`, whose body is written once."""

    @abstractmethod
    def when(self, condition: Value) -> AbstractContextManager: ...

    @abstractmethod
    def constant(self, number: Any, kind: str, width: int) -> Value: ...

    @abstractmethod
    def instruction(self, name: str, operands: list[Value]) -> Any: ...

    @abstractmethod
    def function(self, name: str, x: Value) -> Value:
        """An elementary function: exp, log, sigmoid, tanh and so on."""

    @abstractmethod
    def cast(self, value: Value, kind: str) -> Value: ...

    @abstractmethod
    def load(self, array: Array, offset: Any, width: int) -> Value: ...

    @abstractmethod
    def store(self, array: Array, offset: Any, value: Value) -> None: ...

    @abstractmethod
    def declare(self, kind: str, width: int) -> Any: ...

    @abstractmethod
    def read(self, variable: Variable) -> Value: ...

    @abstractmethod
    def assign(self, variable: Variable, value: Value) -> None: ...

    @abstractmethod
    def integer(self, name: str) -> Value:
        """One of the kernel's whole-number arguments."""

    @abstractmethod
    def array(self, name: str, kind: str) -> Array:
        """One of the kernel's array arguments, whose entries all nets share."""

    @abstractmethod
    def members_array(self, name: str, kind: str, block: Any, entries: Any) -> Array:
        """One block of an array argument that is laid out [block, entry, lane]."""

    @abstractmethod
    def local(self, kind: str, entries: int, lanes: int) -> Array:
        """Zeroed memory of the thread's own."""

    @abstractmethod
    def blocks(self) -> Iterator[Any]:
        """The blocks of nets that this thread trains."""

    # The rest matter only where values are wider than one number, or threads share a net.

    def spread(self, value: Value, width: int) -> Value:
        raise NotImplementedError

    def shuffle(self, a: Value, b: Value, picks: list[int]) -> Value:
        """The picked numbers of `a` and `b` laid end to end."""
        raise NotImplementedError

    def reinterpret(self, value: Value, kind: str) -> Value:
        """The same bits, as another kind."""
        raise NotImplementedError

    def any(self, mask: Value) -> Value:
        return mask

    def prefetch(self, array: Array, index: Any) -> None:
        return

    def forget_loads(self) -> None:
        """Makes the compiler read the weights again. Otherwise it holds them all, and spills them to the stack."""
        return

    def barrier(self) -> None:
        return
