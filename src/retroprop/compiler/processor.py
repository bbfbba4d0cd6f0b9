"""What this CPU can do, as LLVM finds it. Every choice that differs between CPUs starts here."""

from functools import cache
from typing import NamedTuple

from llvmlite import binding as llvm

_AVX512 = ("avx512f", "avx512vl", "avx512dq", "avx512bw")


class Processor(NamedTuple):
    """All three are in LLVM's spelling, such as "x86_64", "nehalem" and "+sse4.2,-avx"."""

    architecture: str
    name: str
    features: str

    def has(self, *features: str) -> bool:
        return _present(self.features).issuperset(features)

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def is_arm(self) -> bool:
        """Every 64-bit ARM has NEON and FMA, whether or not its system lists any features."""
        return self.architecture in ("aarch64", "arm64")

    @property
    def has_fma(self) -> bool:
        """Whether one instruction computes a·b + c, and rounds only once."""
        return self.is_arm or self.has("fma")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has(*_AVX512) else 32 if self.has("avx") else 16

    @property
    def vector_count(self) -> int:
        return 32 if self.is_arm or self.has(*_AVX512) else 16


@cache
def _present(features: str) -> frozenset[str]:
    return frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))


@cache
def host() -> Processor:
    architecture = llvm.get_process_triple().partition("-")[0]
    return Processor(architecture, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
