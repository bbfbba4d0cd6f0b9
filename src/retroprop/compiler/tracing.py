"""Runs a function on made-up tensors, and records the operations that reach torch's dispatcher as a graph.

The dispatcher lies below autograd, so a backward pass is recorded like any other code. A mode belongs to its
thread and patches nothing, so threads can trace side by side.
"""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from retroprop.compiler import indexing, operations
from retroprop.compiler.graph import ROWS, Graph, Name, Node, NotCompilable, in_order
from retroprop.compiler.simplifying import rewritten, simplified
from retroprop.compiler.traced import Builder, Flat, Shape, Traced, part_by_part
from retroprop.compiler.values import BYTES, COMPARISONS, FLOATS

Inputs = Mapping[Name, tuple[Shape, torch.dtype] | Tensor]  # a tensor is used itself, in place of a made-up one
Function = Callable[[dict[Name, Tensor]], Mapping[Name, Tensor]]

READS_VALUES = ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "__dlpack__")
_FEWEST_ROWS = 23  # a length that a formula is unlikely to spell out
_PLAIN_NUMBERS = (0, 0.5, 1, 2, math.inf)  # and their negatives; other numbers are data, and change no code


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import torch's own compiler, which takes seconds


def trace(function: Function, inputs: Inputs, label: str = "") -> Graph:
    """The graph of `function`, whose results are stored under their names. A size may be ROWS.

    It is traced twice, on other values and numbers of rows. Whatever depends on those, or on an earlier call,
    makes the two graphs differ.
    """
    first, second = islice(_recordings(function, inputs, label), 2)
    if any(node.shape.count(ROWS) + node.reduced.count(ROWS) > 1 for node in first.nodes) or any(
        ROWS in node.shape + node.reduced and any(edge.node in first.after_rows for edge in node.operands)
        for node in first.nodes
    ):
        raise NotCompilable("it mixes the rows of a batch")
    if first.text != second.text or not all(map(_same, first.captured.values(), second.captured.values())):
        raise NotCompilable("it depends on the number of rows, or changes from call to call")
    return first


class _RowsMistakable(NotCompilable):
    """A captured tensor has an axis as long as the made-up rows."""


def _recordings(function: Function, inputs: Inputs, label: str) -> Iterator[Graph]:
    """Each on another number of rows. The rows' axis is known by its length, so no other axis may have that."""
    shapes = [_form(given)[0] for given in inputs.values()]
    sizes = [math.prod(size for size in shape if size != ROWS) for shape in shapes]
    taken = {size for shape in shapes for size in shape} | {*sizes, *_sums_by_name(inputs, sizes)}
    has_rows = any(ROWS in shape for shape in shapes)  # if not, no length is ever taken for theirs
    for rows in count(_FEWEST_ROWS):
        if rows not in taken:
            with suppress(_RowsMistakable):
                yield _record(function, inputs, rows if has_rows else -rows, label)


def _form(given: tuple[Shape, torch.dtype] | Tensor) -> tuple[Shape, torch.dtype]:
    return (tuple(given.shape), given.dtype) if isinstance(given, Tensor) else given


def _sums_by_name(inputs: Inputs, sizes: list[int]) -> list[int]:
    """The lengths that the inputs of one name have when they are laid end to end."""
    sums: Counter[str] = Counter()
    for name, size in zip(inputs, sizes, strict=True):
        sums[name.text] += size
    return list(sums.values())


def _same(a: Tensor, b: Tensor) -> bool:
    return a.numpy().tobytes() == b.numpy().tobytes()


def _record(function: Function, inputs: Inputs, rows: int, label: str) -> Graph:
    recorder = _Recorder(rows, label)
    with torch.inference_mode(False), torch.no_grad():
        given = {name: recorder.example(name, form) for name, form in inputs.items()}
        try:
            with _ValuesHidden(recorder), recorder:
                results = {name: recorder.traced(tensor) for name, tensor in function(given).items()}
        except NotCompilable:
            raise
        except Exception as error:  # a user's formula may fail on made-up numbers in any way
            raise NotCompilable(f"it fails on made-up numbers ({error!r:.200})") from error
    stores = []
    for name, result in results.items():
        result = result.joined() if isinstance(result, Flat) else result
        store = (result.to(_kind(_form(inputs[name])[1])) if name in inputs else result).stored_as(name)
        if store.operands[0].node.detail != name or store.operands[0].axes != store.target:
            stores.append(store)
    return recorder.graph(stores)


def _kind(dtype: torch.dtype) -> str:
    if (kind := str(dtype).removeprefix("torch.")) not in BYTES:
        raise NotCompilable(f"it has no {dtype}")
    return kind


class _ValuesHidden(TorchFunctionMode):
    """Some ways to read a tensor's values go past the dispatcher."""

    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in READS_VALUES and not self.recorder.is_fixed(args[0]):
            raise NotCompilable("its control flow, or a Python number in it, depends on a tensor's values")
        return func(*args, **(kwargs or {}))


class _Recorder(DispatchMode):
    def __init__(self, rows: int, label: str) -> None:
        super().__init__()
        self.rows, self.label, self.builder = rows, label, Builder()
        self._generator = torch.Generator().manual_seed(abs(rows))
        self._traced = WeakTensorKeyDictionary()  # a tensor's stand-in, and its memory's count of writes by then
        self._writes: Counter[int] = Counter()
        self._borrowed: dict[int, Tensor] = {}  # the inputs and the captured tensors, by their memory
        self._captured: dict[Name, Tensor] = {}

    def example(self, name: Name, given: tuple[Shape, torch.dtype] | Tensor) -> Tensor:
        shape, dtype = _form(given)
        if isinstance(tensor := given, tuple):
            sizes = [self.rows if size == ROWS else size for size in shape]
            values = torch.rand(sizes, generator=self._generator, dtype=torch.float32, device="cpu")
            tensor = (values if dtype.is_floating_point else values > 0.5).to(dtype)
        self._borrowed[_memory(tensor)] = tensor
        self._bind(tensor, self.builder.input(name, _kind(dtype), shape))
        return tensor

    def _bind(self, tensor: Tensor, value: Traced | Flat) -> None:
        self._traced[tensor] = value, self._writes[_memory(tensor)]

    def traced(self, tensor: Tensor) -> Traced | Flat:
        if tensor not in self._traced:
            self._capture(tensor)
        value, writes = self._traced[tensor]
        if writes != self._writes[_memory(tensor)]:
            raise NotCompilable("it changes a tensor in place through another view of it")
        return value

    def is_fixed(self, tensor: Tensor) -> bool:
        """Whether it comes from constants and captured tensors alone."""
        if tensor not in self._traced:
            return True
        nodes = in_order(part.node for part in Flat.of(self.traced(tensor)).parts)
        return all(node.detail in self._captured for node in nodes if node.operation == "input")

    def _capture(self, tensor: Tensor) -> None:
        """A tensor from outside the function. The graph takes a copy as an input, in float64."""
        if self.rows in (*tensor.shape, tensor.numel()):
            raise _RowsMistakable
        kind, name = _kind(tensor.dtype), Name(f"{self.label} tensor {len(self._captured)}")
        with torch._C._DisableTorchDispatch():
            self._captured[name] = copy = tensor.detach().to("cpu", copy=True).double()
            if kind == "int64" and (copy.abs() >= 2**53).any():
                raise NotCompilable("it captures a whole number of over 53 bits")
        self._borrowed[_memory(tensor)] = tensor
        self._bind(tensor, self.builder.input(name, "float64", tuple(tensor.shape)).to(kind))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:  # before it runs, so that it draws nothing
            raise NotCompilable("it draws random numbers")
        if name == "_local_scalar_dense" and self.is_fixed(args[0]):
            return func(*args)
        if name in operations.DECOMPOSED and func in decomposition_table:
            with self:
                return inspect.unwrap(decomposition_table[func])(*args, **kwargs)
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # torch itself splits these up, but not inside one of its own definitions
                return func.decompose(*args, **kwargs)
        if func is torch.ops.aten.view.dtype:
            raise NotCompilable("it reads a tensor's bits as another dtype")
        in_place = name.endswith("_") and not name.endswith("__")
        if "out" in kwargs or (in_place and self._is_borrowed(args[0])):
            raise NotCompilable(f"it changes a tensor from outside itself, by {name}()")
        name = name[:-1] if in_place else name
        if not any(name in table for table in _TABLES):
            given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            if not in_place and all(map(self.is_fixed, given)):  # such as arange(); the result is captured
                return tree_map_only(Tensor, Tensor.clone, func(*args, **kwargs))
            raise NotCompilable(f"it has no version of {name}()")
        operands, keywords = self._stand_ins(args), {key: self._stand_ins(value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        try:
            values = self._lower(name, args, operands, keywords, result)
        except (TypeError, AttributeError) as error:  # a form of the operation that its table entry does not take
            raise NotCompilable(f"it has no version of {name}() for these arguments") from error
        if in_place:
            self._writes[_memory(result)] += 1
        for tensor, value in zip(
            *(([result], [values]) if isinstance(result, Tensor) else (result, values)), strict=True
        ):
            self._bind(tensor, value)
        return result

    def _is_borrowed(self, tensor: Tensor) -> bool:
        return tensor not in self._traced or _memory(tensor) in self._borrowed

    def _stand_ins(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._stand_ins(item) for item in argument]
        return self.traced(argument) if isinstance(argument, Tensor) else argument

    def _shape(self, tensor: Tensor) -> Shape:
        if not tensor.numel():
            raise NotCompilable("it makes an empty tensor")
        return tuple(ROWS if size == self.rows else size for size in tensor.shape)

    def _lower(self, name: str, args: tuple, operands: list, keywords: dict, result: Any) -> Any:
        kind = _kind((result if isinstance(result, Tensor) else result[0]).dtype)
        if name in operations.FILLED:
            return self.builder.constant(operations.FILLED[name](*operands), kind, self._shape(result))
        is_flat = name in operations.ELEMENTWISE and any(isinstance(operand, Flat) for operand in operands)
        if is_flat and (parts := part_by_part(operands)):
            return Flat(tuple(self._elementwise(name, args, own, keywords, kind) for own in parts))
        if name not in (*operations.TAKES_FLAT, *indexing.TAKES_FLAT):
            operands = _mapped(operands, lambda x: x.joined() if isinstance(x, Flat) else x)
        if name == "expand":
            return operands[0].expand(self._shape(result))
        if name in operations.STRUCTURAL or name in indexing.INDEXING:
            # An index keeps its kind.
            fitted = (
                operands if name in indexing.INDEXING and name not in ("cat", "stack") else _as_kind(operands, kind)
            )
            values = (operations.STRUCTURAL | indexing.INDEXING)[name](*fitted, **keywords)
            if isinstance(result, Tensor):
                return values.reshape(self._shape(result))
            return [value.reshape(self._shape(tensor)) for value, tensor in zip(values, result, strict=True)]
        return self._elementwise(name, args, operands, keywords, kind).expand(self._shape(result))

    def _elementwise(self, name: str, args: tuple, operands: list, keywords: dict, kind: str) -> Traced:
        working, condition = _working_kind(name, args, kind), operations.CONDITIONS.get(name)
        fitted = [x if place == condition else _as_kind(x, working) for place, x in enumerate(operands)]
        return operations.ELEMENTWISE[name](*fitted, **keywords).to(kind)

    def graph(self, stores: list[Node]) -> Graph:
        """Its numbers become inputs, so that a new value of one needs no new code."""
        ranges = {
            name: torch.arange(count, dtype=torch.float64, device="cpu") for name, count in self.builder.ranges.items()
        }
        known, graph = self._captured | ranges, simplified(Graph(stores))

        def with_numbers_as_data(node: Node, copy: Node) -> Node:
            if node.operation == "constant" and node.kind in FLOATS and abs(node.detail) not in _PLAIN_NUMBERS:
                name = Name(f"{self.label} number {len(graph.captured)}")
                graph.captured[name] = torch.tensor(node.detail, dtype=torch.float64, device="cpu")
                return Node("input", node.kind, detail=name)
            if node.operation == "input" and node.detail in known:
                graph.captured[node.detail] = known[node.detail]
            return copy

        return rewritten(graph, with_numbers_as_data)


_TABLES = (operations.ELEMENTWISE, operations.STRUCTURAL, operations.FILLED, indexing.INDEXING, ("expand",))


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _working_kind(name: str, args: tuple, kind: str) -> str:
    """The kind that torch computes an elementwise operation in, if its result has this kind."""
    if name in COMPARISONS:
        kind = _kind(torch.result_type(*args))
    elif name in ("isnan", "isinf"):
        kind = _kind(args[0].dtype)
    elif name.startswith("logical"):
        return "bool"
    elif kind == "float32" and any(isinstance(x, Tensor) and x.ndim and x.dtype == torch.float64 for x in args):
        return "float64"  # in place, only the result is narrowed
    if kind == "bool" and name in operations.COUNTS_BOOLEANS:
        return "int32"
    return kind


def _mapped(operand: Any, function: Callable) -> Any:
    return [_mapped(item, function) for item in operand] if isinstance(operand, list) else function(operand)


def _as_kind(operand: Any, kind: str) -> Any:
    def cast(x: Any) -> Any:
        return Flat(tuple(map(cast, x.parts))) if isinstance(x, Flat) else x.to(kind) if isinstance(x, Traced) else x

    return _mapped(operand, cast)
