"""Traces a GPU's problem on the CPU. On a GPU torch picks other operations, such as cuDNN's, that hide their work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from retroprop.training.problem import Problem

_READS_NO_VALUES = ("__get__", "__len__", "__hash__", "size", "dim", "numel", "is_floating_point", "untyped_storage")


@contextmanager
def on_the_cpu(problem: Problem) -> Iterator[None]:
    """A module keeps its own tensors, since a loss may refer to them, and only their memory is swapped."""
    if problem.like.is_cpu:
        yield
        return
    module = problem.module.module if problem.module else torch.nn.Module()
    originals = [(tensor, tensor.data) for tensor in (*module.parameters(), *module.buffers())]
    try:
        for tensor, data in originals:
            tensor.data = data.cpu()
        with _CopiesToCpu():
            yield
    finally:
        for tensor, data in originals:
            tensor.data = data


class _CopiesToCpu(TorchFunctionMode):
    """For the other tensors on the GPU that a user's code reads, such as a loss's class weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS_NO_VALUES:
            return func(*args, **(kwargs or {}))
        kept = int((name.endswith("_") and not name.endswith("__")) or name == "__setitem__")  # changed in place
        read, kwargs = tree_map_only(Tensor, _copy_on_cpu, (args[kept:], kwargs or {}))
        return func(*args[:kept], *read, **kwargs)


def _copy_on_cpu(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu else tensor.cpu()
