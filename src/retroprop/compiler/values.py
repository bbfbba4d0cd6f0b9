"""Stand-ins for the numbers that a kernel will compute.

A kernel is written by ordinary Python that runs once. Arithmetic on a `Value` does not compute: it tells a
`Machine` to write that instruction. So sizes, formulas and options cost nothing at run time, and one source
serves the CPU's vector lanes and a GPU's threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

FLOATS = ("float32", "float64")
INDEX = "int64"
BYTES = {"float32": 4, "float64": 8, "bool": 1, "int32": 4, "int64": 8, "int128": 16}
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
    __xor__, __floordiv__, __lshift__, __rshift__ = map(_operator, ("xor", "floordiv", "shl", "shr"))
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


def total_of(values: list[Value], combine: Callable = Value.__add__) -> Value:
    """Combines in pairs, so that the chain of operations is short."""
    middle = len(values) // 2
    return combine(total_of(values[:middle], combine), total_of(values[middle:], combine)) if middle else values[0]


@dataclass(frozen=True, eq=False)
class Index:
    """A constant plus multiples of loop counters. Kept in this form, most of an address is known in advance."""

    constant: int = 0
    terms: tuple[tuple[Value, int], ...] = ()

    @classmethod
    def of(cls, number: "Index | Value | int") -> "Index":
        if isinstance(number, Index):
            return number
        return cls(0, ((number, 1),)) if isinstance(number, Value) else cls(number)

    @property
    def key(self) -> tuple:
        return self.constant, *((counter.handle, factor) for counter, factor in self.terms)

    def __add__(self, other: "Index | Value | int") -> "Index":
        other = Index.of(other)
        return Index(self.constant + other.constant, self.terms + other.terms)

    def __mul__(self, factor: int) -> "Index":
        return Index(self.constant * factor, tuple((counter, own * factor) for counter, own in self.terms))

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        if any(factor % divisor for _, factor in self.terms):
            quotient = Index.of(self.value() // divisor)
            return quotient, self + quotient * -divisor
        whole, rest = divmod(self.constant, divisor)
        return Index(whole, tuple((counter, factor // divisor) for counter, factor in self.terms)), Index(rest)

    def value(self) -> Any:
        parts = [counter if factor == 1 else counter * factor for counter, factor in self.terms]
        return sum(parts[1:] + [self.constant] * bool(self.constant), parts[0]) if parts else self.constant


@dataclass(frozen=True)
class Array:
    """Entries in memory, `pitch` numbers apart. An entry is `lanes` numbers: one for each member of a block."""

    machine: "Machine"
    handle: Any
    kind: str
    lanes: int = 1
    pitch: int = 1
    start: Index = Index()

    def offset(self, index: Any) -> Index:
        return self.start + Index.of(index) * self.pitch

    def load(self, index: Any, count: int = 1) -> Value:
        return self.machine.load(self, self.offset(index), count * self.lanes)

    def store(self, index: Any, value: Any, count: int = 1) -> None:
        self.machine.store(self, self.offset(index), self.machine.fit(value, self.kind, count * self.lanes))

    def after(self, entries: Any) -> "Array":
        return self.machine.rebased(replace(self, start=self.offset(entries)))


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
    """Writes a kernel's instructions. `real` is the kind of a float that meets no other, and `lanes` is the
    number of members in a block."""

    real: str
    lanes: int

    def apply(self, name: str, *operands: Any) -> Value:
        kind, width = self._common(operands)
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
        kind = next((k for k in ("float64", "float32", "int128", "int64", "int32") if k in kinds), "bool")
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
    def load(self, array: Array, offset: Index, width: int) -> Value: ...

    @abstractmethod
    def store(self, array: Array, offset: Index, value: Value) -> None: ...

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
        """One of the kernel's array arguments, whose entries all members share."""

    @abstractmethod
    def members_array(self, name: str, kind: str, block: Any, entries: Any) -> Array:
        """One block of an array argument that is laid out [block, entry, lane]."""

    @abstractmethod
    def local(self, kind: str, entries: int, lanes: int) -> Array:
        """Zeroed memory of the thread's own."""

    @abstractmethod
    def workspace(self, kind: str, entries: int, lanes: int, shared: bool = False) -> Array:
        """Memory of any size, which starts as zeros. It is the thread's own, unless a team `shared` it."""

    @abstractmethod
    def blocks(self) -> Iterator[Any]:
        """The blocks of members that this thread works on."""

    @abstractmethod
    def own_lanes(self) -> Sequence[Any]:
        """The lanes of a block that this thread's values hold."""

    def load_each(self, array: Array, places: Sequence[Index], count: int) -> list[Value]:
        """`count` neighbouring numbers for each of the thread's lanes, from that lane's own place."""
        return [array.load(places[0] + k) for k in range(count)]

    def pick_each(self, array: Array, places: Sequence[Index]) -> Value:
        """For each of the thread's lanes, its own number of the entry at its own place."""
        return array.load(places[0])

    @abstractmethod
    def rebased(self, array: Array) -> Array:
        """The same memory, perhaps under a handle that needs no offset."""

    @abstractmethod
    def routine(self) -> AbstractContextManager:
        """What is written inside may be compiled apart, and only once if the same code stands again."""

    # The rest matter only where values are wider than one number, or threads share the work.

    def spread(self, value: Value, width: int) -> Value:
        raise NotImplementedError

    def shuffle(self, a: Value, b: Value, picks: list[int]) -> Value:
        """The picked numbers of `a` and `b` laid end to end."""
        raise NotImplementedError

    def fold(self, value: Value, combine: Callable, width: int) -> Value:
        """Combines the halves of a vector until it has this width."""
        while value.width > width:
            half = value.width // 2
            value = combine(*(self.shuffle(value, value, list(range(k, k + half))) for k in (0, half)))
        return value

    def joined(self, parts: list[Value]) -> Value:
        """A power of two of equal parts, laid end to end."""
        return total_of(parts, lambda a, b: self.shuffle(a, b, list(range(2 * a.width))))

    def padded(self, value: Value, width: int, filled: int, padding: float = 0) -> Value:
        """The first `filled` numbers of a vector, followed by padding up to this width."""
        if filled == width:
            return value
        fill = self.constant(padding, value.kind, value.width)
        return self.shuffle(
            value, fill, [k % value.width if k < filled else value.width + k % value.width for k in range(width)]
        )

    def reinterpret(self, value: Value, kind: str) -> Value:
        """The same bits, as another kind."""
        raise NotImplementedError

    def any(self, mask: Value) -> Value:
        return mask

    def prefetch(self, array: Array, index: Any) -> None:
        return

    def forget_loads(self) -> None:
        """Makes LLVM read memory again. Otherwise it holds all that it has read, and spills it to the stack."""
        return

    def barrier(self) -> None:
        return
