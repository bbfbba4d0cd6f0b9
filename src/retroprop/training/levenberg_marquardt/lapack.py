"""SciPy's BLAS and LAPACK, for a kernel to call."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limits: list[Any] = []  # one for each kernel that is running


@cache
def routines() -> dict[str, int]:
    """Their addresses, which SciPy exports for compiled code."""
    from scipy.linalg import cython_blas, cython_lapack

    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsules = cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__
    return {name: address_of(capsules[name], name_of(capsules[name])) for name in ("dsyrk", "dlacpy", "dposv")}


@contextmanager
def on_one_thread() -> Iterator[None]:
    """BLAS's threads would change the rounding, and on a busy machine their waits can take most of the time.

    Its limit belongs to the whole process. So the first kernel to start sets it, and the last to end lifts it.
    """
    with _lock:
        _limits.append(_limits[0] if _limits else _blas().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


@cache
def _blas() -> ThreadpoolController:
    routines()  # which loads SciPy's
    return ThreadpoolController().select(user_api="blas")
