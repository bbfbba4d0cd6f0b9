"""numpy's PCG64 streams for many seeds at once. Seeding one of its generators takes longer than training a small net.

A stream's state has 128 bits. Each draw sets state ← a·state + increment, and folds the state to 64 bits.
"""

from functools import cache
from itertools import permutations

import numpy as np

from retroprop.compiler.cpu import CpuMachine
from retroprop.compiler.native import Kernel, Team
from retroprop.compiler.values import INDEX, Value, Variable

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645  # a
_ARGUMENTS = ("blocks", "draws", "seeds", "jump", "out")


class Streams:
    def __init__(self, seeds: np.ndarray, kernel: Kernel | None = None) -> None:
        self._seeds, self._team = _seed_sequences(seeds), Team(kernel or _checked_kernel())

    def raw(self, start: int, draws: int) -> np.ndarray:
        """[seeds, draws]: for each seed, PCG64(seed).advance(start).random_raw(draws)."""
        jump, out = _jump(start), np.empty((len(self._seeds), draws), np.uint64)
        self._team.run([len(out), draws, self._seeds.ctypes.data, jump.ctypes.data, out.ctypes.data])
        return out


def _jump(draws: int) -> np.ndarray:
    """The factors p and q for which the state after these draws is p·start + q·increment."""
    # n steps take a state s to aⁿ·s + (aⁿ − 1)/(a − 1)·increment. Seeding takes one, from start + increment.
    power = pow(_MULTIPLIER, draws + 1, (_MULTIPLIER - 1) << 128)  # this modulus keeps the division exact
    factors = (power, power + (power - 1) // (_MULTIPLIER - 1))
    return np.frombuffer(b"".join((factor % 2**128).to_bytes(16, "little") for factor in factors), np.uint64)


class _Hash:
    """The hash of numpy's SeedSequence, whose constant moves on with each use."""

    def __init__(self, constant: int, multiplier: int) -> None:
        self.constant, self.multiplier = constant, multiplier

    def __call__(self, words: np.ndarray) -> np.ndarray:
        words = words ^ np.uint32(self.constant)
        self.constant = self.constant * self.multiplier % 2**32
        return _folded(words * np.uint32(self.constant))


def _folded(words: np.ndarray) -> np.ndarray:
    return words ^ (words >> 16)


def _seed_sequences(seeds: np.ndarray) -> np.ndarray:
    """[seeds, 8] words of 32 bits: each stream's start and increment, as numpy's SeedSequence makes them."""
    hash_in, hash_out = _Hash(0x43B0D7E5, 0x931E8875), _Hash(0x8B51F9DD, 0x58F38DED)
    zeros = np.zeros_like(seeds)
    pool = [hash_in(part.astype(np.uint32)) for part in (seeds, seeds >> 32, zeros, zeros)]
    for source, target in permutations(range(4), 2):
        pool[target] = _folded(pool[target] * np.uint32(0xCA01F9DD) - hash_in(pool[source]) * np.uint32(0x4973F715))
    words = [hash_out(part) for part in pool * 2]
    return np.stack([words[k] for k in (2, 3, 0, 1, 6, 7, 4, 5)], 1)  # numpy puts the high 64 bits first


@cache
def _checked_kernel() -> Kernel:
    kernel, seed = Kernel("pcg64", _write), 2**40 + 1
    if kernel.is_new:
        found = Streams(np.array([seed]), kernel).raw(5, 3)[0]
        if not np.array_equal(found, np.random.PCG64(seed).advance(5).random_raw(3)):
            raise RuntimeError("the compiled random numbers differ from numpy's")
        kernel.keep()
    return kernel


def _write() -> CpuMachine:
    machine = CpuMachine("float64", 1, _ARGUMENTS)
    seeds, jump, draws = machine.array("seeds", "int128"), machine.array("jump", "int128"), machine.integer("draws")
    for stream in machine.blocks():
        start, increment = seeds.load(2 * stream), (seeds.load(2 * stream + 1) << 1) | 1
        state = Variable(jump.load(0) * start + jump.load(1) * increment)
        out = machine.array("out", INDEX).after(stream * draws)
        for draw in machine.loop(0, draws):
            state.value = state.value * _MULTIPLIER + increment
            high, low = (state.value >> 64).to(INDEX), state.value.to(INDEX)
            out.store(draw, _rotated_right(high ^ low, (high >> 58) & 63))
    return machine


def _rotated_right(bits: Value, places: Value) -> Value:
    return bits.machine.apply("lshr", bits, places) | (bits << (-places & 63))
