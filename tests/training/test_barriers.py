"""Takes each barrier out of a team's kernel in turn, and shows that the result then differs from one thread's.

The two threads take turns: one runs alone to the next barrier, and then the other. So a race goes wrong every time.
"""

import ctypes
import threading
import traceback
from collections import defaultdict
from dataclasses import replace

import pytest

import retroprop as rp
from retroprop.compiler.cpu import CpuMachine
from retroprop.compiler.native import Kernel
from tests.compiler.harness import forget_kernels
from tests.training.differential import Case, same_bits
from tests.training.differential_modules import ModuleCase

pytestmark = pytest.mark.slow
NORMED = rp.UpdateRule(lambda w, g, settings: w - settings.lr * g * w.norm() / g.norm())
CASES = {
    "shared weights": (Case((120, 170, 3), 100, 40, validation="rows"), {}),
    "one output": (Case((120, 170, 1), 100, 40, optimizer="adam"), {}),
    "a rule that reads all the weights": (Case((120, 170, 3), 100, 40), {"optimizer": NORMED}),
    "shared weights, long batches": (Case((300, 310, 1), 700, 600, weighted=True, validation="rows"), {}),
    "parts": (Case((40, 45, 1), 700, 250, validation="rows", optimizer="momentum"), {}),
    "parts, and a rule that reads all the weights": (Case((40, 45, 3), 600, 250), {"optimizer": NORMED}),
    "parts, long batches": (Case((40, 45, 3), 1300, 900, weighted=True), {}),
    "a module": (ModuleCase((60, 90, 2), 105, 64, validation="rows", optimizer="momentum"), {}),
    "a module that sums its rows": (ModuleCase((150, 200, 2), 45, 40, module="centred"), {"optimizer": NORMED}),
}


class Turns:
    def __init__(self, monkeypatch):
        self.places = []  # for each barrier that has been written, the place in the source that asked for it
        self.dropped, self.leader = None, 0
        self._turn, self._running, self._changed = None, set(), threading.Condition()
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64)(self._arrive)
        run = Kernel.__call__

        def in_turns(kernel, arguments):
            thread, threads = arguments[:2]
            if threads == 1:
                return run(kernel, arguments)
            self._start(thread)
            run(kernel, arguments)
            self._hand_over(thread, ends=True)

        monkeypatch.setattr(CpuMachine, "barrier", lambda machine: self._write(machine))
        monkeypatch.setattr(Kernel, "__call__", in_turns)

    def _write(self, machine):
        calls = (call for call in reversed(traceback.extract_stack()) if call.filename != __file__)
        self.places.append(next(f"{call.name}, line {call.lineno}" for call in calls if call.name != "wait"))
        address, thread = ctypes.cast(self._callback, ctypes.c_void_p).value, machine.integer("thread").handle
        with machine.when(machine.integer("threads") > 1):
            machine._let("i32", f"call i32 inttoptr (i64 {address} to ptr)(i64 {len(self.places) - 1}, i64 {thread})")

    def _start(self, thread):
        with self._changed:
            self._running.add(thread)
            if len(self._running) == 2:
                self._turn = self.leader
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._turn == thread)

    def _arrive(self, barrier, thread):
        if barrier != self.dropped:
            self._hand_over(thread)
        return 0

    def _hand_over(self, thread, ends=False):
        with self._changed:
            if ends:
                self._running.remove(thread)
            self._turn = next(iter(self._running - {thread} or self._running), None)
            self._changed.notify_all()
            self._changed.wait_for(lambda: ends or self._turn == thread)


@pytest.fixture
def turns(monkeypatch, tmp_path):
    forget_kernels(monkeypatch, tmp_path)
    return Turns(monkeypatch)


@pytest.mark.parametrize("method", ["delta", "autograd"])
@pytest.mark.parametrize("name", CASES)
def test_the_barriers_suffice_whichever_thread_leads(name, method, turns):
    case, changes = CASES[name]
    case = replace(case, method=method)
    expected = case.by_the_kernel(1, **changes)
    assert turns.places
    for turns.leader in (0, 1):
        assert same_bits(case.by_the_kernel(2, **changes), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a race may well diverge
def test_every_barrier_in_the_source_is_needed(turns, monkeypatch, tmp_path):
    needed = defaultdict(bool)
    for number, (case, changes) in enumerate(CASES.values()):
        forget_kernels(monkeypatch, tmp_path / str(number))
        turns.dropped, first = None, len(turns.places)
        expected = case.by_the_kernel(1, **changes)
        for barrier in range(first, len(turns.places)):
            turns.dropped = barrier
            for turns.leader in (0, 1):
                differs = not same_bits(case.by_the_kernel(2, **changes), expected)
                needed[turns.places[turns.dropped]] |= differs
    assert needed
    assert [place for place in needed if not needed[place]] == []
