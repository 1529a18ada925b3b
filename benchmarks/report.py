"""What a measure returns, and how it is printed."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Literal


@dataclass(frozen=True)
class Target:
    direction: Literal["at least", "at most"]
    ratio: float

    def is_met_by(self, ratio: float) -> bool:
        return ratio >= self.ratio if self.direction == "at least" else ratio <= self.ratio


def at_least(ratio: float) -> Target:
    return Target("at least", ratio)


def at_most(ratio: float) -> Target:
    return Target("at most", ratio)


@dataclass(frozen=True)
class Row:
    """One figure, a sample per repeat, and what it is held against, if anything."""

    label: str
    unit: str
    samples: Sequence[float]
    baseline: str = ""
    baseline_samples: Sequence[float] = ()
    target: Target | None = None

    @property
    def ratios(self) -> list[float]:
        """Paired by repeat, so that a machine's drifting speed cancels out."""
        if not self.baseline_samples:
            return []
        return [a / b for a, b in zip(self.samples, self.baseline_samples, strict=True)]

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        return "met" if self.target.is_met_by(median(self.ratios)) else "missed"

    def as_json(self) -> dict[str, object]:
        ratio = median(self.ratios) if self.ratios else None
        return {**asdict(self), "ratio": ratio, "verdict": self.verdict or None}


def table(rows: Iterable[Row]) -> str:
    header = ["Measure", "Unit", "Figure", "Against", "Its figure", "Ratio", "Target", "Result"]
    lines = [header, ["---"] * len(header), *map(_cells, rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cells(row: Row) -> list[str]:
    return [
        row.label,
        row.unit,
        _summary(row.samples),
        row.baseline,
        _summary(row.baseline_samples),
        _summary(row.ratios),
        f"{row.target.direction} {row.target.ratio:g}" if row.target else "",
        row.verdict,
    ]


def _summary(samples: Sequence[float]) -> str:
    if not samples:
        return ""
    middle = median(samples)
    decimals = 0 if abs(middle) >= 100 else 1 if abs(middle) >= 10 else 2
    low, high = min(samples), max(samples)
    dash = " to " if low < 0 else "-"
    return f"{middle:,.{decimals}f} ({low:,.{decimals}f}{dash}{high:,.{decimals}f})"
