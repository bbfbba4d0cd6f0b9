"""Builds a plan's kernel for a CPU or a GPU, and starts it on tensors."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.compiler.cpu import CpuMachine
from retroprop.compiler.cuda import CudaMachine
from retroprop.compiler.graph import NotCompilable
from retroprop.compiler.native import Kernel, Team, aligned_zeros
from retroprop.compiler.ptx import CudaKernel
from retroprop.compiler.values import Machine
from retroprop.training.engines.compiled.plan import Plan

building = threading.RLock()  # held while a kernel is planned, built and checked
_ROWS_PER_THREAD = 12


@dataclass(unsafe_hash=True)
class Program:
    """A kernel. Programs of one description are one program, whatever values their plans have captured."""

    description: str
    write: Callable[[Machine, Plan], None]
    arrays: tuple[str, ...]
    integers: tuple[str, ...]
    plan: Plan = field(compare=False)
    checked: bool = field(default=False, compare=False)
    fault: str | None = field(default=None, compare=False)

    @classmethod
    def of(cls, plan: Plan, write: Callable, arrays: Sequence[str], integers: Sequence[str]) -> "Program":
        arrays = (*arrays, *(f"captured_{k}" for k in range(len(plan.graphs))))
        return _first_of_its_kind(cls(plan.description, write, arrays, tuple(integers), plan))

    @cached_property
    def kernel(self) -> Any:
        try:
            if self.plan.schedule.cuda:
                return CudaKernel(self.cuda_machine())
            return Kernel(self.write.__name__ + self.description, self._cpu_machine)
        except Exception as error:  # eager torch can still run it, and the run reports this
            raise NotCompilable(f"the compiler failed on it ({error!r:.200})") from error

    def cuda_machine(self) -> CudaMachine:
        machine = CudaMachine(self.plan.schedule.real, self.plan.schedule.tiling.lanes, self.arrays, self.integers)
        self.write(machine, self.plan)
        return machine

    def _cpu_machine(self) -> CpuMachine:
        machine = CpuMachine(self.plan.schedule.real, self.plan.schedule.tiling.lanes, self.arrays + self.integers)
        self.write(machine, self.plan)
        return machine

    def require_agreement(self, gap_to_torch: Callable[[], float], tolerance: float) -> None:
        """New code first runs beside eager torch. A gap of NaN tells nothing, so the next use checks again."""
        on_cpu = not self.plan.schedule.cuda
        if not (self.checked or self.fault or (on_cpu and not self.kernel.is_new)):
            with nullcontext() if on_cpu else _without_cudnn():
                gap = gap_to_torch()
            if gap > tolerance:
                self.fault = f"the compiled code differs from eager torch by {gap:.2g} of the result"
            elif gap <= tolerance:
                self.checked = True
                if on_cpu:
                    self.kernel.keep()
        if self.fault:
            raise NotCompilable(self.fault)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its convolutions round float32 to ten bits by default, which would look like a fault in ours."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@lru_cache(maxsize=256)
def _first_of_its_kind(program: Program) -> Program:
    return program


class Launcher:
    """Holds what one caller needs to run a program: its threads, and its plan's captured values."""

    def __init__(self, program: Program, plan: Plan, device: torch.device, micro_rows: int) -> None:
        self.program, self.plan, self.device, self.lanes = program, plan, device, plan.schedule.tiling.lanes
        self._captured = {f"captured_{k}": self.placed(values) for k, values in enumerate(plan.captured.values())}
        least_rows = plan.schedule.tiling.width if plan.schedule.fixed_rows else _ROWS_PER_THREAD
        most_threads = min(torch.get_num_threads(), plan.schedule.parts or micro_rows // least_rows)
        threads = max(1, most_threads) if plan.schedule.team else 1
        self._team = None if plan.schedule.cuda else Team(program.kernel, threads)

    def __call__(self, arguments: Mapping[str, Any]) -> None:
        """Arrays are contiguous tensors or numpy arrays. Those left out are not used."""
        program, arguments = self.program, self._captured | dict(arguments)
        arrays = [arguments.get(name) for name in program.arrays]
        integers: list[Any] = [arguments[name] for name in program.integers]
        if self._team:
            return self._team.run([*map(_address, arrays), *integers])
        arrays = [self.placed(array) for array in arrays]  # kept until the launch is in the queue
        program.kernel(self.device, arguments["blocks"], [*map(_address, arrays), *integers])

    def placed(self, array: Any) -> Any:
        """On the kernel's device. CUDA takes the numbers at once, and the host need not wait for them to arrive."""
        if self.device.type == "cpu" or not isinstance(array, np.ndarray):
            return array
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self.device, non_blocking=True)

    def to_lanes(self, table: Any) -> Any:
        """A view of [members, entries] as [blocks, entries, lanes]."""
        table = indexable(table)
        blocks = table.reshape(-1, self.lanes, *table.shape[1:])
        return blocks.swapaxes(1, -1)

    def contiguous_lanes(self, table: Any) -> Any:
        """A copy of the same, on the kernel's device."""
        lanes = self.to_lanes(table)
        if isinstance(lanes, Tensor):
            return lanes.clone(memory_format=torch.contiguous_format)
        return self.placed(lanes.copy())

    def packed(self, sections: Sequence[Tensor], feedback: Sequence[Tensor] = ()) -> Any:
        """The state, [blocks, places, lanes], from its first sections and the feedback, each as [members, …]."""
        plan, first = self.plan, sections[0]
        shape = (first.shape[0] // self.lanes, plan.state_size, self.lanes)
        state: Any = aligned_zeros(math.prod(shape), plan.schedule.real) if first.is_cpu else first.new_zeros(shape)
        state = state.reshape(shape)
        parts = [(number * plan.section_stride, plan.places, section) for number, section in enumerate(sections)]
        for name, (start, layout) in plan.feedback.items():
            parts.append((start, layout.places, feedback[int(name.text.split()[-1])].flatten(1)))
        for start, places, part in parts:
            if shape[0] * self.lanes == 1:  # numpy is much quicker with one axis
                state[0, start:, 0][places] = indexable(part)[0]
            else:
                state[:, start:][:, places] = self.to_lanes(part)
        return state

    def unpacked(self, state: Any, sections: int) -> Tensor:
        """[members, sections, weights] of the first few sections."""
        stride, places = self.plan.section_stride, self.plan.places
        parts = indexable(state)[:, : sections * stride].reshape(len(state), sections, stride, self.lanes)
        picked = parts.take(places, 2) if isinstance(parts, np.ndarray) else parts[:, :, places]
        members = picked.swapaxes(1, 3).swapaxes(2, 3).reshape(-1, sections, len(places))
        return members if isinstance(members, Tensor) else torch.from_numpy(members)


def as_lines(table: Tensor, dtype: torch.dtype) -> Tensor:
    """A kernel reads whole numbers as floats."""
    return (table if table.dtype == dtype else table.to(dtype)).contiguous()


def indexable(table: Any) -> Any:
    """On a CPU numpy picks entries faster, and wakes no threads to compete with the kernel's."""
    return table.numpy() if isinstance(table, Tensor) and table.is_cpu else table


def on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def _address(array: Any) -> int:
    return 0 if array is None else array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()
