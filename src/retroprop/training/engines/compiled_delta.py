"""The delta rule through the compiled kernel, on a CPU or a GPU."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.formulas.batching import Batching
from retroprop.formulas.stopping import COLUMN
from retroprop.kernel.cache import kernel_for
from retroprop.kernel.plan import ARGUMENTS, ARRAYS, INTEGERS, make_plan
from retroprop.training.engines.base import Engine, Stretch
from retroprop.training.job import Job
from retroprop.training.population import Population

_CUDA_THREADS_PER_BLOCK = 128
_ROWS_PER_THREAD = 12


class KernelEngine(Engine):
    name = "kernel"

    def __init__(self, job: Job, sample: Population, cuda: bool = False) -> None:
        super().__init__(job)
        self.plan = make_plan(
            job.architecture,
            job.loss,
            job.update_rule,
            job.dtype,
            job.batch_rows,
            population=job.population,
            side_by_side=job.side_by_side,
            cuda=cuda,
            weighted=sample.row_weights is not None,
            validated=job.validation is not None,
            validation_weighted=sample.validation_weights is not None,
        )
        self.kernel = kernel_for(self.plan)
        self.lanes = self.plan.lanes
        self.batching = Batching.of(job.rows, job.batch_rows, self.plan.piece_rows)
        self.updates_per_second = 1e9 / ((job.architecture.weight_count + 200) * self.batching.piece_rows)
        most_threads = min(torch.get_num_threads(), self.plan.parts or self.batching.piece_rows // _ROWS_PER_THREAD)
        self.threads = max(1, most_threads) if self.plan.team else 1
        self._team: ThreadPoolExecutor | None = None

    def load(self, population: Population) -> None:
        plan, job = self.plan, self.job
        self.population = population = population.padded(plan.lanes)
        blocks = len(population) // plan.lanes
        state = population.weights.new_zeros(blocks, plan.sections, plan.section_stride, plan.lanes)
        parts = [population.weights, *population.memory.unbind(1), population.kept]
        for number, part in enumerate(parts):
            _indexable(state)[:, number][:, plan.places] = _indexable(self._to_lanes(part))
        validation = job.validation or job.training
        nothing = state.new_zeros(1)
        self.arrays: dict[str, Tensor] = dict.fromkeys(ARRAYS, nothing) | {
            "state": state,
            "ledger": self._to_lanes(population.ledger).to(job.device, copy=True).contiguous(),
            "scratch": nothing if plan.cuda else state.new_zeros(plan.scratch_size * plan.lanes),
            "x": job.training.x,
            "y": job.training.y,
            "validation_x": validation.x,
            "validation_y": validation.y,
        }
        for name in ("row_weights", "validation_weights"):
            if (weights := getattr(population, name)) is not None:
                self.arrays[name] = self._to_lanes(weights)
        self.arrays = {name: array.contiguous() for name, array in self.arrays.items()}
        self.integers = dict.fromkeys(INTEGERS, 0) | self.batching._asdict()
        self.integers |= {"blocks": blocks, "pieces": self.batching.pieces, "threads": self.threads}
        self.integers |= {"validation_rows": len(validation.x), "records_history": int(not job.population)}

    def advance(self, stretch: Stretch) -> np.ndarray:
        epochs_before = 0 if self.job.population else int(self.column("epochs")[0])
        history = np.empty((1 if self.job.population else len(stretch.rate_factors), 2))
        stride = self.job.rows if len(stretch.order) > 1 else 0
        integers = self.integers | {"first_piece": stretch.first, "last_piece": stretch.last, "order_stride": stride}
        fresh = {"history": history, "order": stretch.order, "rate_factors": stretch.rate_factors}
        (self._launch_on_gpu if self.plan.cuda else self._launch)(fresh, integers)
        return history[: 0 if self.job.population else int(self.column("epochs")[0]) - epochs_before]

    def _launch(self, fresh: dict[str, np.ndarray], integers: dict[str, int]) -> None:
        fresh["arrivals"] = np.zeros(1, np.int64)
        values = {name: array.data_ptr() for name, array in self.arrays.items()} | integers
        values |= {name: array.ctypes.data for name, array in fresh.items()}
        arguments = np.array([[values[name] for name in ARGUMENTS]] * self.threads, np.int64)
        if self.threads == 1:
            self.kernel(arguments[0])
            return
        arguments[:, ARGUMENTS.index("thread")] = range(self.threads)
        arguments[:, ARGUMENTS.index("give_way")] = _give_way_address()
        self._team = self._team or ThreadPoolExecutor(self.threads - 1)
        helpers = [self._team.submit(self.kernel, row) for row in arguments[1:]]
        self.kernel(arguments[0])
        for helper in helpers:
            helper.result()

    def _launch_on_gpu(self, fresh: dict[str, np.ndarray], integers: dict[str, int]) -> None:
        from numba import cuda

        device = self.job.device
        arrays = self.arrays | {name: torch.from_numpy(array).to(device) for name, array in fresh.items()}
        flat = [arrays[name].view(-1) for name in ARRAYS]
        threads = min(_CUDA_THREADS_PER_BLOCK, integers["blocks"] * self.lanes)
        launch = self.kernel[-(-integers["blocks"] * self.lanes // threads), threads]
        if device.type == "cpu":  # numba's simulator
            launch(*(array.numpy() for array in flat), *(integers[name] for name in INTEGERS))
            return
        torch.cuda.synchronize(device)
        with cuda.gpus[device.index or 0]:
            launch(*map(cuda.as_cuda_array, flat), *(integers[name] for name in INTEGERS))
            cuda.synchronize()

    def column(self, name: str) -> np.ndarray:
        return self.arrays["ledger"].cpu().numpy()[:, getattr(COLUMN, name)].ravel()

    def store(self) -> Population:
        state, places = _indexable(self.arrays["state"])[:, : self.plan.memory + 2], self.plan.places
        sections = torch.as_tensor(state.take(places, 2) if isinstance(state, np.ndarray) else state[:, :, places])
        sections = sections.permute(0, 3, 1, 2).flatten(0, 1)
        ledger = self.arrays["ledger"].mT.flatten(0, 1).to("cpu", copy=True)
        return replace(
            self.population, weights=sections[:, 0], memory=sections[:, 1:-1], kept=sections[:, -1], ledger=ledger
        )

    def _to_lanes(self, table: Tensor) -> Tensor:
        """[members, entries] as [blocks, entries, lanes]."""
        return table.unflatten(0, (-1, self.lanes)).mT


def _indexable(tensor: Tensor) -> Any:
    """On a CPU numpy picks entries faster, and wakes no threads to compete with the kernel's."""
    return tensor.numpy() if tensor.is_cpu else tensor


@cache
def _give_way_address() -> int:
    function = ctypes.windll.kernel32.SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield  # type: ignore[attr-defined]
    return ctypes.cast(function, ctypes.c_void_p).value or 0
