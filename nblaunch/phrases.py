"""Numbers and lists as messages spell them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import groupby


def ranges(numbers: Iterable[int]) -> str:
    """`0-3,7`."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def ranks(numbers: Iterable[int], noun: str = "rank") -> str:
    """`rank 1` or `ranks 0-7`."""
    listed = list(numbers)
    return f"{noun}{'' if len(listed) == 1 else 's'} {ranges(listed)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(byte_count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if byte_count < 1024:
            return f"{byte_count:.0f} {unit}"
        byte_count /= 1024
    return f"{byte_count:.1f} GiB"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def listed(names: Collection[str], most: int = 8) -> str:
    return quoted(list(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
