"""Keeps torch's operations on the calling thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

TORCH_GRAIN = 32768  # torch starts no threads for fewer entries


@contextmanager
def torch_on_this_thread() -> Iterator[None]:
    """Torch's threads round the ends of their shares differently, and then spin, which slows the kernel's.

    OpenMP's limit belongs to the calling thread, and leaves torch's own setting and all other threads alone.
    """
    torch.get_num_threads()  # torch sets a thread's limit when that thread first asks, which would undo ours
    with _openmp().limit(limits=1):
        yield


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(prefix=["libgomp", "libiomp", "libomp"])  # MSVC's has one limit for all
