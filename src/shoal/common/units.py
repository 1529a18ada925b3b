"""Durations, sizes and counts, as people write and read them."""

import re
from collections.abc import Sequence

from shoal.errors import UsageError

_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"\d+(?:\.\d+)?"
_TERM = rf"({_NUMBER})(ms|[smhd])"


def parse_duration(text: str) -> float:
    """Seconds in "90", "500ms", "10m" or "1h30m"."""
    compact = text.replace(" ", "").lower()
    if re.fullmatch(_NUMBER, compact):
        return float(compact)
    if not re.fullmatch(f"(?:{_TERM})+", compact):
        raise UsageError(f"{text!r} is not a duration; write it like 30s, 10m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_TERM, compact))


def format_duration(seconds: float) -> str:
    """The largest unit that fits, as in an AGE column."""
    for unit in "dhm":
        if seconds >= 2 * _SECONDS[unit]:
            return f"{int(seconds // _SECONDS[unit])}{unit}"
    return f"{max(int(seconds), 0)}s"


def format_rate(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"


def list_some(items: Sequence[object], limit: int) -> str:
    """As in "a, b and 3 more"."""
    listed = ", ".join(map(str, items[:limit]))
    return listed if len(items) <= limit else f"{listed} and {len(items) - limit} more"


def format_pause(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def parse_size(text: str) -> int:
    """Bytes in "4096", "500M" or "8Gi"."""
    if not (
        match := re.fullmatch(rf"({_NUMBER})(?:([KMGT])(I?))?B?", text.replace(" ", "").upper())
    ):
        raise UsageError(f"{text!r} is not a size; write it like 500M or 8Gi")
    power = "KMGT".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_size(count: int) -> str:
    """Rounded up, so that a bound stays one."""
    power = min(max(count.bit_length() - 1, 10) // 10, 4)
    return f"{-(-10 * count // 1024**power) / 10:g} {'KMGT'[power - 1]}iB"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' * noun.endswith('h') or 's'}"
