"""Compiles a function of tensors by itself, with no training around it, and compares it with torch."""

import math
from functools import cache

import numpy as np
import torch

from retroprop.compiler.buffers import Buffer
from retroprop.compiler.cpu import CpuMachine
from retroprop.compiler.graph import ROWS, Name
from retroprop.compiler.layout import Tiling, best_layout
from retroprop.compiler.native import Kernel, Team, aligned_zeros
from retroprop.compiler.routine import Routine, captured_values
from retroprop.compiler.tiles import Span
from retroprop.compiler.tracing import trace
from retroprop.training.engines.compiled import launching

MOST_ROWS = 24
ALONG_ENTRIES = Tiling(width=8, lanes=1, accumulators=12, panel=2, rows=MOST_ROWS, rows_width=4, unrolls=False)
ACROSS_LANES = Tiling(width=1, lanes=4, accumulators=3, panel=3, rows=MOST_ROWS, rows_width=1, unrolls=False)


def traced(function, tensors, with_rows=()):
    """The function takes the tensors as keywords, and returns a dict. A result replaces the tensor of its name."""
    inputs = {
        Name(name): ((ROWS, *tensor.shape[1:]) if name in with_rows else tuple(tensor.shape), tensor.dtype)
        for name, tensor in tensors.items()
    }

    def by_name(given):
        results = function(**{name.text: tensor for name, tensor in given.items()})
        return {Name(name): result for name, result in results.items()}

    return trace(by_name, inputs)


def compiled(function, members, tiling=ALONG_ENTRIES, with_rows=()):
    """Each member's tensors after the compiled function has run, without their axes of size 1."""
    graph = traced(function, members[0], with_rows)
    rows = len(members[0][with_rows[0]]) if with_rows else 0
    ends = [node for node in graph.nodes if node.operation in ("input", "store") and node.detail not in graph.captured]
    nodes = {node.detail.text: node for node in reversed(ends)}
    layouts = {name: best_layout(graph, node, tiling) for name, node in nodes.items()}
    kinds = {name: "int32" if node.kind == "bool" else node.kind for name, node in nodes.items()}

    def write():
        machine = CpuMachine("float64", tiling.lanes, ["blocks", "rows", "captured", *nodes])
        for block in machine.blocks():
            arrays = {name: machine.members_array(name, kinds[name], block, 0) for name in nodes}
            buffers = {Name(name): Buffer(arrays[name], layouts[name]) for name in nodes}
            routine = Routine(machine, graph, tiling, buffers, machine.array("captured", "float64"))
            routine.run(Span(0, machine.integer("rows")))
        return machine

    memory, places = {}, {}
    for name, node in nodes.items():
        layout = layouts[name]
        memory[name] = aligned_zeros(layout.size * tiling.lanes, kinds[name]).reshape(-1, tiling.lanes)
        every_place = layout.places.reshape(layout.shape)
        places[name] = every_place[tuple(slice(rows if size == ROWS else size) for size in node.shape)]
        if name in members[0]:
            memory[name][every_place] = math.nan if "float" in node.kind else 1  # spare rows must not count
            for lane, tensors in enumerate(members):
                memory[name][places[name], lane] = tensors[name].numpy().reshape(np.shape(places[name]))
    captured = captured_values(graph, tiling)
    Team(Kernel("never cached", write)).run([1, rows, *(array.ctypes.data for array in (captured, *memory.values()))])
    return [
        tensors | {n: torch.tensor(memory[n][places[n], lane].astype(node.kind)) for n, node in nodes.items()}
        for lane, tensors in enumerate(members)
    ]


def assert_same(found, expected, label, ulps=16, floor=0.0, signed_zeros=False):
    """Floats may differ by some units in the last place of their own size plus `floor`; the rest not at all."""
    limits = torch.finfo(expected.dtype) if expected.is_floating_point() else None
    rtol, atol = (ulps * limits.eps, ulps * limits.eps * floor + limits.tiny) if limits else (0, 0)
    found = found.reshape(expected.shape)
    torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m: f"{label}: {m}")
    if signed_zeros and limits:
        assert torch.equal(found.signbit()[expected == 0], expected.signbit()[expected == 0]), f"{label}: sign of 0"


def assert_matches_torch(function, tensors, tiling=ALONG_ENTRIES, with_rows=(), **closeness):
    """Each lane gets the entries in another order."""
    members = [{name: tensor.roll(lane) for name, tensor in tensors.items()} for lane in range(tiling.lanes)]
    for given, found in zip(members, compiled(function, members, tiling, with_rows), strict=True):
        for name, expected in (given | function(**given)).items():
            assert_same(found[name], expected.detach(), name, **closeness)


def forget_kernels(monkeypatch, folder):
    """Until the test ends, there is an empty cache in this folder, and no kernel from before in memory."""
    monkeypatch.setenv("RETROPROP_CACHE_DIR", str(folder))
    monkeypatch.setattr(launching, "_first_of_its_kind", cache(lambda program: program))
