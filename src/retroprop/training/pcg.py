"""numpy's PCG64 streams for many seeds at once. Seeding one of numpy's generators takes longer than training a small net."""

from functools import cache

import numpy as np

from retroprop.compiler.cpu import CpuMachine
from retroprop.compiler.native import Kernel, Team
from retroprop.compiler.values import INDEX, Value, Variable

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_ARGUMENTS = ("blocks", "draws", "seeds", "jump", "out")


class Streams:
    def __init__(self, seeds: np.ndarray) -> None:
        self._seeds, self._run = _seed_sequences(seeds), Team(_kernel()).run

    def raw(self, start: int, draws: int) -> np.ndarray:
        """[seeds, draws]: for each seed, PCG64(seed).advance(start).random_raw(draws)."""
        # After n steps, the state is aⁿ·s + (aⁿ − 1)/(a − 1)·c. Seeding starts at s + c, and takes one step.
        power = pow(_MULTIPLIER, start + 1, (_MULTIPLIER - 1) << 128)
        factors = (power, power + (power - 1) // (_MULTIPLIER - 1))
        jump = np.frombuffer(b"".join((factor % 2**128).to_bytes(16, "little") for factor in factors), np.uint64)
        out = np.empty((len(self._seeds), draws), np.uint64)
        self._run([len(out), draws, self._seeds.ctypes.data, jump.ctypes.data, out.ctypes.data])
        return out


def _seed_sequences(seeds: np.ndarray) -> np.ndarray:
    """[seeds, 8] words of 32 bits: each stream's 128-bit start and increment, from numpy's SeedSequence hash."""

    def hasher(constant: int, multiplier: int):  # type: ignore[no-untyped-def]
        def hashed(words: np.ndarray) -> np.ndarray:
            nonlocal constant
            words, constant = words ^ np.uint32(constant), constant * multiplier % 2**32
            return folded(words * np.uint32(constant))

        return hashed

    def folded(words: np.ndarray) -> np.ndarray:
        return words ^ words >> 16

    hashed = hasher(0x43B0D7E5, 0x931E8875)
    pool = [hashed(part.astype(np.uint32)) for part in (seeds, seeds >> 32, 0 * seeds, 0 * seeds)]
    for source in range(4):
        for target in set(range(4)) - {source}:
            pool[target] = folded(pool[target] * np.uint32(0xCA01F9DD) - hashed(pool[source]) * np.uint32(0x4973F715))
    words = list(map(hasher(0x8B51F9DD, 0x58F38DED), pool * 2))
    return np.stack([words[k] for k in (2, 3, 0, 1, 6, 7, 4, 5)], 1)


@cache
def _kernel() -> Kernel:
    kernel = Kernel("pcg64", _write)
    seeds = np.array([2**40 + 1])
    if kernel.is_new:
        streams = Streams.__new__(Streams)
        streams._seeds, streams._run = _seed_sequences(seeds), Team(kernel).run
        if not np.array_equal(streams.raw(5, 3)[0], np.random.PCG64(seeds[0]).advance(5).random_raw(3)):
            raise RuntimeError("the compiled random numbers differ from numpy's")
        kernel.keep()
    return kernel


def _write() -> CpuMachine:
    machine = CpuMachine("float64", 1, _ARGUMENTS)
    seeds, jump, draws = machine.array("seeds", "int128"), machine.array("jump", "int128"), machine.integer("draws")
    for stream in machine.blocks():
        increment = seeds.load(2 * stream + 1) << 1 | 1
        state = Variable(jump.load(0) * seeds.load(2 * stream) + jump.load(1) * increment)
        out = machine.array("out", INDEX).after(stream * draws)
        for draw in machine.loop(0, draws):
            state.value = state.value * _MULTIPLIER + increment
            high = (state.value >> 64).to(INDEX)
            out.store(draw, _rotated_right(high ^ state.value.to(INDEX), high >> 58 & 63))
    return machine


def _rotated_right(bits: Value, places: Value) -> Value:
    return bits.machine.apply("lshr", bits, places) | bits << (-places & 63)
