"""The CPU's machine: it writes vector instructions as the text of an LLVM module."""

import re
import struct
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from retroprop.compiler import elementary, processor
from retroprop.compiler.values import BYTES, COMPARISONS, FLOATS, INDEX, Array, Index, Machine, Value, Variable

# Every kernel starts with these arguments, which `native.Kernel` fills in.
TEAM_ARGUMENTS = ("thread", "threads", "arrivals", "give_way", "own_workspace", "shared_workspace")
CACHE_LINE = 64

_TYPES = {"float32": "float", "float64": "double", "bool": "i1", "int32": "i32", "int64": "i64", "int128": "i128"}
_FLOAT_OPERATIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER_OPERATIONS = {"floordiv": "udiv", "shr": "ashr"}
_INTRINSICS = {"abs": "fabs", "muladd": "fmuladd"}
_X86_FLUSH_DENORMALS, _ARM_FLUSH_DENORMALS = 0x8040, 1 << 24
_SPINS_BEFORE_YIELDING = 2000
_LOCAL_BYTES, _STACK_BYTES = 2**13, 2**16  # of one array on the stack, and of all of them
_NAME = re.compile(r"%[vb]\d+|^b\d+(?=:)", re.MULTILINE)


def _type(kind: str, width: int) -> str:
    return _TYPES[kind] if width == 1 else f"<{width} x {_TYPES[kind]}>"


def _typed(value: Value) -> str:
    return f"{_type(value.kind, value.width)} {value.handle}"


class CpuMachine(Machine):
    """The kernel takes a pointer to one int64 for each of its `arguments`: a number, or an array's address."""

    def __init__(self, real: str, lanes: int, arguments: Sequence[str]) -> None:
        self.real, self.lanes = real, lanes
        self._entry: list[str] = []  # what must stand at the start of the function being written
        self._body: list[str] = []
        self._types: dict[str, str] = {}
        self._known: ChainMap[str, str] = ChainMap()  # instructions already written, where they are still in reach
        self._declarations: set[str] = set()
        self._routines: dict[str, str] = {}
        self._labels, self._stack_bytes, self._workspace_bytes = 0, 0, {"own": 0, "shared": 0}
        self._open(arguments)

    def _open(self, arguments: Sequence[str]) -> None:
        """Writes the kernel's first lines."""
        table = Array(self, "%arguments", INDEX)
        self._arguments = {name: table.load(place) for place, name in enumerate((*TEAM_ARGUMENTS, *arguments))}
        self._barriers_passed = self.zero(1, INDEX)
        # One aligned slot that cannot be optimised away aligns the whole stack, and so every spilled vector.
        self._body.append(f'call void asm sideeffect "", "r"(ptr {self.local(INDEX, 1, 1).handle})')

    def module_text(self) -> str:
        """It defines `kernel`, and `workspace_bytes`: what one thread needs, and what a team shares."""
        own, shared = self._workspace_bytes.values()
        parts = [f"@workspace_bytes = constant [2 x i64] [i64 {own}, i64 {shared}]", *sorted(self._declarations)]
        parts += [f"define internal void {name}{text}" for text, name in self._routines.items()]
        parts += ["define void @kernel(ptr %arguments) #0 {", *self._entry, *self._body, "ret void", "}"]
        return "\n".join([*parts, 'attributes #0 = { nounwind "min-legal-vector-width"="512" }', ""])

    def _let(self, result: str, text: str, lines: list[str] | None = None) -> str:
        self._types[name := f"%v{len(self._types)}"] = result
        (self._body if lines is None else lines).append(f"{name} = {text}")
        return name

    def _pure(self, result: str, text: str) -> str:
        if text not in self._known:
            self._known[text] = self._let(result, text)
        return self._known[text]

    def _call(self, name: str, result: str, arguments: list[str]) -> str:
        types = (re.match(r"<.*?>|\S+", argument)[0] for argument in arguments)  # type: ignore[index]
        self._declarations.add(f"declare {result} @{name}({', '.join(types)})")
        return f"call {result} @{name}({', '.join(arguments)})"

    def constant(self, number: Any, kind: str, width: int) -> Value:
        if kind in FLOATS:
            with np.errstate(over="ignore"):
                text = "0x" + struct.pack(">d", np.dtype(kind).type(number)).hex()
        else:
            text = str(bool(number)).lower() if kind == "bool" else str(int(number))
        return Value(self, text if width == 1 else f"splat ({_TYPES[kind]} {text})", kind, width)

    def instruction(self, name: str, operands: list[Value]) -> Any:
        first, last = operands[0], operands[-1]
        result, pair = _type(last.kind, last.width), f"{_typed(first)}, {last.handle}"
        if name == "where":
            text = f"select {', '.join(map(_typed, operands))}"
        elif name in COMPARISONS:
            how = f"fcmp {'u' if name == 'ne' else 'o'}" if first.kind in FLOATS else "icmp s"
            how = how.removesuffix("s") if name in ("eq", "ne") else how
            result, text = _type("bool", first.width), f"{how}{name} {pair}"
        elif first.kind not in FLOATS and name in ("not", "neg"):
            return (first ^ self.constant(-1, first.kind, 1) if name == "not" else 0 - first).handle
        elif first.kind not in FLOATS:
            text = f"{_INTEGER_OPERATIONS.get(name, name)} {pair}"
        elif name == "neg":
            text = f"fneg {_typed(first)}"
        elif name in _FLOAT_OPERATIONS:
            text = f"{_FLOAT_OPERATIONS[name]} {pair}"
        else:
            suffix = ("" if first.width == 1 else f"v{first.width}") + "f" + first.kind[-2:]
            text = self._call(f"llvm.{_INTRINSICS.get(name, name)}.{suffix}", result, list(map(_typed, operands)))
        return self._pure(result, text)

    def function(self, name: str, x: Value) -> Value:
        x = Value(self, x.handle, x.kind, x.width)  # forgets its factors: the functions rely on each rounding
        return elementary.FUNCTIONS[name](x) if name in elementary.FUNCTIONS else self.apply(name, x)

    def cast(self, value: Value, kind: str) -> Value:
        if kind == "bool":
            return value != 0
        if value.kind == "bool":
            return self.where(value, self.constant(1, kind, 1), 0)
        widens = BYTES[kind] > BYTES[value.kind]
        if value.kind not in FLOATS:
            return self._convert("sitofp" if kind in FLOATS else "sext" if widens else "trunc", value, kind)
        if kind in FLOATS:
            return self._convert("fpext" if widens else "fptrunc", value, kind)
        whole = self._convert("fptosi", value, kind)  # out of range it is undefined, until it is frozen
        return Value(self, self._pure(_type(kind, value.width), f"freeze {_typed(whole)}"), kind, value.width)

    def reinterpret(self, value: Value, kind: str) -> Value:
        return self._convert("bitcast", value, kind)

    def _convert(self, how: str, value: Value, kind: str) -> Value:
        result = _type(kind, value.width)
        return Value(self, self._pure(result, f"{how} {_typed(value)} to {result}"), kind, value.width)

    def spread(self, value: Value, width: int) -> Value:
        assert value.width == 1
        return self.shuffle(value, value, [0] * width)

    def shuffle(self, a: Value, b: Value, picks: list[int]) -> Value:
        element, pair = _TYPES[a.kind], [_typed(a), _typed(b)]
        if len(picks) == 1:
            side, place = divmod(picks[0], a.width)
            if a.width == 1:
                return (a, b)[side]
            return Value(self, self._pure(element, f"extractelement {pair[side]}, i32 {place}"), a.kind)
        if a.width == 1:
            one = f"<1 x {element}>"
            pair = [f"{one} {self._pure(one, f'insertelement {one} poison, {typed}, i32 0')}" for typed in pair]
        text = f"shufflevector {', '.join(pair)}, <{len(picks)} x i32> <{', '.join(f'i32 {k}' for k in picks)}>"
        return Value(self, self._pure(_type(a.kind, len(picks)), text), a.kind, len(picks))

    def any(self, mask: Value) -> Value:
        if mask.width == 1:
            return mask
        bits = self._pure(f"i{mask.width}", f"bitcast {_typed(mask)} to i{mask.width}")
        return Value(self, self._pure("i1", f"icmp ne i{mask.width} {bits}, 0"), "bool")

    def _address(self, array: Array, offset: Index) -> str:
        address = array.handle
        for step in ([replace(offset, constant=0).value()] if offset.terms else []) + [offset.constant]:
            if isinstance(step, Value) or step:
                place = _typed(self.fit(step, INDEX))
                address = self._pure("ptr", f"getelementptr {_TYPES[array.kind]}, ptr {address}, {place}")
        return address

    def rebased(self, array: Array) -> Array:
        return replace(array, handle=self._address(array, array.start), start=Index())

    def load(self, array: Array, offset: Index, width: int) -> Value:
        result, address = _type(array.kind, width), self._address(array, offset)
        text = f"load {result}, ptr {address}, align {min(8, BYTES[array.kind])}"
        return Value(self, self._let(result, text), array.kind, width)

    def store(self, array: Array, offset: Index, value: Value) -> None:
        address = self._address(array, offset)
        self._body.append(f"store {_typed(value)}, ptr {address}, align {min(8, BYTES[array.kind])}")

    def own_lanes(self) -> Sequence[Any]:
        return range(self.lanes)

    def load_each(self, array: Array, places: Sequence[Index], count: int) -> list[Value]:
        """It loads each lane's numbers together, and transposes them: gather instructions are slower."""
        columns, group = [], min(len(places), 32 // BYTES[array.kind])
        for first in range(0, count, group):
            filled = min(group, count - first)
            width = 1 << (filled - 1).bit_length()
            rows = [self.padded(array.load(place + first, filled), width, filled) for place in places]
            together = group // width
            vectors = [self.joined(rows[k : k + together]) for k in range(0, len(rows), together)]
            parts = [self._dealt(vectors[k : k + width]) for k in range(0, len(vectors), width)]
            columns += [self.joined([part[k] for part in parts]) for k in range(filled)]
        return columns

    def _dealt(self, vectors: list[Value]) -> list[Value]:
        """The vectors' numbers, dealt in turn to as many vectors."""
        for _ in range(len(vectors).bit_length() - 1):
            pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [self.shuffle(a, b, list(range(odd, 2 * a.width, 2))) for odd in (0, 1) for a, b in pairs]
        return vectors

    def pick_each(self, array: Array, places: Sequence[Index]) -> Value:
        return self.joined([self.load(array, array.offset(place) + lane, 1) for lane, place in enumerate(places)])

    def prefetch(self, array: Array, index: Any) -> None:
        arguments = [f"ptr {self._address(array, array.offset(index))}", "i32 0", "i32 3", "i32 1"]
        self._body.append(self._call("llvm.prefetch.p0", "void", arguments))

    def declare(self, kind: str, width: int) -> Any:
        return self._let("ptr", f"alloca {_type(kind, width)}", self._entry)

    def read(self, variable: Variable) -> Value:
        result = _type(variable.kind, variable.width)
        return Value(self, self._let(result, f"load {result}, ptr {variable.handle}"), variable.kind, variable.width)

    def assign(self, variable: Variable, value: Value) -> None:
        self._body.append(f"store {_typed(value)}, ptr {variable.handle}")

    def _label(self) -> str:
        self._labels += 1
        return f"b{self._labels}"

    @contextmanager
    def _branch(self, condition: Value, then: str | None = None) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self._body += [f"br i1 {condition.handle}, label %{inside}, label %{after}", f"{inside}:"]
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self._body += [f"br label %{then or after}", f"{after}:"]

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        test = self._label()
        self._body += [f"br label %{test}", f"{test}:"]
        with self._branch(condition(), then=test):
            yield

    def when(self, condition: Value) -> Any:
        return self._branch(self.fit(condition, "bool"))

    @contextmanager
    def routine(self) -> Iterator[None]:
        outside = self._entry, self._body, self._known
        self._entry, self._body, self._known = [], [], ChainMap()
        first_own = len(self._types)
        yield
        text = "\n".join([*self._entry, *self._body, "ret void"])
        self._entry, self._body, self._known = outside
        # Names are given afresh, in their order, so that the same code has the same text.
        numbers = {name: k for k, name in enumerate(dict.fromkeys(name.lstrip("%") for name in _NAME.findall(text)))}
        given = [f"%{name}" for name in numbers if name[0] == "v" and int(name[1:]) < first_own]
        listed = ", ".join(f"{self._types[name]} {name}" for name in given)
        text = _NAME.sub(
            lambda found: f"{found[0].rstrip('0123456789')}{numbers[found[0].lstrip('%')]}",
            f"({listed}) noinline #0 {{\n{text}\n}}",
        )
        self._body.append(f"call void {self._routines.setdefault(text, f'@routine{len(self._routines)}')}({listed})")

    def integer(self, name: str) -> Value:
        return self._arguments[name]

    def array(self, name: str, kind: str) -> Array:
        return Array(self, self._pure("ptr", f"inttoptr {_typed(self.integer(name))} to ptr"), kind)

    def members_array(self, name: str, kind: str, block: Any, entries: Any) -> Array:
        return Array(self, self.array(name, kind).handle, kind, self.lanes, self.lanes).after(block * entries)

    def local(self, kind: str, entries: int, lanes: int) -> Array:
        size = entries * lanes * BYTES[kind]
        memory = self._let("ptr", f"alloca [{entries * lanes} x {_TYPES[kind]}], align {CACHE_LINE}", self._entry)
        self._entry.append(self._call("llvm.memset.p0.i64", "void", [f"ptr {memory}", "i8 0", f"i64 {size}", "i1 0"]))
        return Array(self, memory, kind, lanes, lanes)

    def workspace(self, kind: str, entries: int, lanes: int, shared: bool = False) -> Array:
        size = entries * lanes * BYTES[kind]
        # LLVM keeps a small local array in registers, and knows that no other store can change it.
        if not shared and size <= _LOCAL_BYTES and (self._stack_bytes + size <= _STACK_BYTES or entries == 1):
            self._stack_bytes += size
            return self.local(kind, entries, lanes)
        whose = "shared" if shared else "own"
        start = self._workspace_bytes[whose]
        self._workspace_bytes[whose] += size + -size % CACHE_LINE
        memory = self.array(f"{whose}_workspace", kind).after(start // BYTES[kind])
        return replace(memory, lanes=lanes, pitch=lanes)

    def blocks(self) -> Iterator[Any]:
        with self._denormals_flushed():
            yield from self.loop(0, self.integer("blocks"))

    def forget_loads(self) -> None:
        self._body.append('call void asm sideeffect "", "~{memory}"()')

    def barrier(self) -> None:
        """Waits for the other threads of the team: it spins, then gives way to the scheduler."""
        threads = self.integer("threads")
        with self.when(threads > 1):
            arrivals = self.array("arrivals", INDEX).handle
            self._let("i64", f"atomicrmw add ptr {arrivals}, i64 1 acq_rel")
            self._barriers_passed.value += threads
            spins = self.zero(1, INDEX)

            def arrived() -> Value:
                return Value(self, self._let("i64", f"load atomic i64, ptr {arrivals} acquire, align 8"), INDEX)

            for _ in self.repeat(lambda: arrived() < self._barriers_passed.value):
                spins.value += 1
                with self.when(spins.value > _SPINS_BEFORE_YIELDING):
                    self.give_way()

    def call(self, address: Value, *arrays: Array) -> None:
        """Calls a C function that takes pointers and returns nothing, as LAPACK's routines do."""
        function = self._pure("ptr", f"inttoptr {_typed(address)} to ptr")
        pointers = ", ".join(f"ptr {self._address(array, array.start)}" for array in arrays)
        self._body.append(f"call void {function}({pointers})")

    def give_way(self) -> None:
        self._let("i32", f"call i32 {self.array('give_way', INDEX).handle}()")

    @contextmanager
    def _denormals_flushed(self) -> Iterator[None]:
        """Converged nets make numbers too small to be normal, which many cores handle very slowly."""
        cpu = processor.host()
        if not (cpu.is_x86 or cpu.is_arm):
            yield
            return
        before = self._float_mode(cpu.is_arm)
        self._set_float_mode(cpu.is_arm, before | (_ARM_FLUSH_DENORMALS if cpu.is_arm else _X86_FLUSH_DENORMALS))
        yield
        self._set_float_mode(cpu.is_arm, before)

    def _float_mode(self, is_arm: bool) -> Value:
        """The thread's floating-point control register: FPCR on ARM, and MXCSR on x86."""
        if is_arm:
            return Value(self, self._let("i64", 'call i64 asm sideeffect "mrs $0, fpcr", "=r"()'), "int64")
        mode = self.zero(1, "int32")
        self._body.append(self._call("llvm.x86.sse.stmxcsr", "void", [f"ptr {mode.handle}"]))
        return mode.value

    def _set_float_mode(self, is_arm: bool, mode: Value) -> None:
        if is_arm:
            self._body.append(f'call void asm sideeffect "msr fpcr, $0", "r,~{{memory}}"({_typed(mode)})')
        else:
            self._body.append(self._call("llvm.x86.sse.ldmxcsr", "void", [f"ptr {Variable(mode).handle}"]))
