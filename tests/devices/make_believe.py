"""A make-believe GPU: the CPU computes, under the rules of a second device.

A tensor is "on the GPU" when its memory carries a mark. That shows where tensors are and when the host would wait. It
says nothing of speed, or of torch's own GPU kernels.
"""

import traceback
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

from retroprop.compiler import ptx
from retroprop.training.engines import choice
from retroprop.training.engines.compiled import launching
from tests.devices.driver import Driver

_ANSWERS_THE_HOST = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__contains__", "__format__"}
_ANSWERS_THE_HOST |= {"__repr__", "equal", "allclose", "nonzero", "masked_select", "unique"}
_TAKES_ANY_DEVICES = {"__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as"}
_READS_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Wait(NamedTuple):
    """The host stood still until the GPU had finished its queue."""

    place: str
    numbers: int  # that were copied


def _memory(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _is_there(tensor):
    return hasattr(_memory(tensor), "on_the_gpu")


def _tensors(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


class Gpu(TorchFunctionMode):
    def __init__(self, kind, is_default):
        super().__init__()
        self.device, self.is_default = torch.device(kind, 0), is_default
        self.waits, self.operations, self.driver = [], 0, Driver()

    def default_device(self):
        return _device.CURRENT_DEVICE or (self.device if self.is_default else torch.device("cpu"))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name in _TAKES_ANY_DEVICES or name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        rule = getattr(self, f"_on_{name.strip('_')}", None)
        return rule(func, *args, **kwargs) if rule else self._computed(func, args, kwargs, _tensors(args, kwargs))

    def _computed(self, func, args, kwargs, operands):
        name, asked = func.__name__, kwargs.get("device")
        if asked is None and func in _device._device_constructors():
            asked = self.default_device()
        there = [tensor for tensor in operands if _is_there(tensor)]
        here = [tensor for tensor in operands if not _is_there(tensor)]
        if there and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert a {self.device} tensor to numpy. Use Tensor.cpu() first.")
        changes_a_host_tensor = name.endswith("_") and not name.endswith("__") and bool(here) and here[0] is operands[0]
        if there and name not in _READS_PYTHON and (changes_a_host_tensor or any(tensor.ndim for tensor in here)):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cpu and {self.device}")
        goes_there = bool(there) if asked is None else self._is_this(asked)
        if asked is not None and goes_there:
            kwargs["device"] = "cpu"
        if goes_there and kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{self.device.type}' device type for generator but found 'cpu'")
        result = func(*args, **kwargs)
        if name in _READS_PYTHON and goes_there != any(tensor is args[-1] for tensor in there):
            self._wait(result)
            result = result.clone()
        elif there and name in (*_ANSWERS_THE_HOST, "numpy"):
            self._wait(*there[: name in ("tolist", "numpy")])
        if goes_there:
            self._mark(*(new for new in _tensors(result) if all(_memory(new) is not _memory(old) for old in here)))
        return result

    def _on_get(self, func, tensor):
        name, value = getattr(func.__self__, "__name__", ""), func(tensor)
        if not _is_there(tensor):
            return value
        if name == "grad" and value is not None:
            self._mark(value)
        return {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}.get(name, value)

    def _on_get_device(self, func, tensor):
        return self.device.index if _is_there(tensor) else func(tensor)

    def _on_data_ptr(self, func, tensor):
        if _is_there(tensor):
            self.driver.addresses.add(func(tensor))
        return func(tensor)

    def _on_getitem(self, func, tensor, index, *value):
        """An index may come from the host, and so may the value that is written to a plain slice."""
        arrays = [part for part in tree_leaves(index) if isinstance(part, Tensor | np.ndarray) and part.ndim]
        for array in arrays:
            is_there = isinstance(array, Tensor) and _is_there(array)
            if is_there and not _is_there(tensor):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            if _is_there(tensor) and (not is_there or array.dtype == torch.bool):
                self._wait(torch.as_tensor(array, device="cpu"))
        if _tensors(value) and not arrays:
            self._cross(value[0], _is_there(tensor), tensor.dtype, False)
            return func(tensor, index, *value)
        return self._computed(func, (tensor, index, *value), {}, _tensors(tensor, value))

    _on_setitem = _on_getitem

    def _on_copy(self, func, tensor, source, non_blocking=False):
        self._cross(source, _is_there(tensor), tensor.dtype, non_blocking)
        return func(tensor, source)

    def _on_cpu(self, func, tensor):
        return self._on_to(func, tensor, "cpu")

    def _on_cuda(self, func, tensor, device=None):
        return self._on_to(func, tensor, "cuda")

    def _on_type_as(self, func, tensor, other):
        return self._on_to(func, tensor, other)

    def _on_to(self, func, tensor, *args, copy=False, **kwargs):
        if like := _tensors(args):
            args = (self.device if _is_there(like[0]) else "cpu", like[0].dtype, *args[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        goes_there, dtype = _is_there(tensor) if device is None else self._is_this(device), dtype or tensor.dtype
        crosses = self._cross(tensor, goes_there, dtype, non_blocking)
        result = tensor.to(dtype, copy=copy or crosses)
        if goes_there:
            self._mark(result)
        return result

    def _cross(self, tensor, goes_there, dtype, non_blocking):
        if goes_there == _is_there(tensor):
            return False
        if self.device.type == "mps" and not goes_there and dtype == torch.float64:
            raise TypeError("moving from mps and widening in one call gives zeros in one release of torch")
        if not (non_blocking and goes_there):
            self._wait(tensor)
        return True

    def _is_this(self, device):
        kind = torch.device(device).type
        assert kind in (self.device.type, "cpu", "meta"), f"there is no {kind} device"
        return kind == self.device.type

    def _mark(self, *tensors):
        for tensor in tensors:
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support it")
            _memory(tensor).on_the_gpu = True
            self.operations += 1

    def _wait(self, *copied):
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
        place = next((f"{file.rpartition('retroprop')[2]}:{line}" for file, line in frames if "retroprop" in file), "")
        self.waits.append(Wait(place, sum(tensor.numel() for tensor in copied) or 1))


_own_programs = cache(lambda program: program)  # apart from a real GPU's


def forget_kernels():
    _own_programs.cache_clear()
    launching._first_of_its_kind.cache_clear()


@contextmanager
def make_believe(kind="cuda", is_default=False, has_extra=True):
    """One GPU of this kind, for the calling thread. It may be torch's default device."""
    gpu = Gpu(kind, is_default)
    stand_ins = [
        (getattr(torch, kind), "device_count", lambda: 1),
        (torch, "get_default_device", gpu.default_device),
        (torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=Driver.STREAM)),
        (torch.backends.cudnn, "is_acceptable", lambda tensor: False),
        (choice, "has_cuda_extra", lambda: has_extra),
        (launching, "_first_of_its_kind", _own_programs),
        (ptx, "_context", cache(ptx._context.__wrapped__)),
        (ptx, "_driver", lambda: gpu.driver),
        (ptx, "to_ptx", str.encode),  # the driver takes the text that the PTX would be made from
        (ptx, "disk", SimpleNamespace(read=lambda key: None, write=lambda key, code: None)),
    ]
    with ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(patch.object(owner, name, stand_in))
        yield stack.enter_context(gpu)
