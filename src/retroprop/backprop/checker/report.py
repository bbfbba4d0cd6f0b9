"""What the checker found."""

from dataclasses import dataclass
from typing import NamedTuple

PASS, KINK, INCONCLUSIVE, FAIL = "pass", "kink", "inconclusive", "fail"


class Entry(NamedTuple):
    """One parameter's verdict, and its entry where the three gradients lie furthest apart."""

    parameter: str
    verdict: str
    gap: float  # as a share of the parameter's largest gradient
    place: tuple[int, ...]
    delta: float
    autograd: float
    numeric: float


@dataclass(frozen=True, repr=False)
class GradientReport:
    """`verdict` is "pass", "kink" (a pass, at a point with no derivative), "inconclusive" or "fail"."""

    verdict: str
    entries: list[Entry]
    culprit: str | None = None  # the formula at fault
    remarks: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.verdict in (PASS, KINK)

    @property
    def worst(self) -> Entry:
        return max(self.entries, key=lambda entry: (entry.verdict == FAIL, entry.gap))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("parameter", "verdict", "gap", "index", "delta", "autograd", "numeric")]
        for name, verdict, gap, place, *values in self.entries:
            rows.append((name, verdict, f"{gap:.0e}", ",".join(map(str, place)), *(f"{v:.5e}" for v in values)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines.append(f"Verdict: {self.verdict}.")
        if self.verdict == FAIL:
            lines.append(
                f"The worst entry is {self.worst.parameter}{list(self.worst.place)}. At fault: {self.culprit}."
            )
        return "\n".join([*lines, *self.remarks])
