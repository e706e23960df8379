"""Which calls of one module an earlier check still speaks for."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from nblaunch.dividing.check import Verdict
from nblaunch.dividing.messages import Doubt, Request

# A check costs about a step. After the first few, a module gets one for this many calls.
_FREE_CHECKS, _CALLS_PER_CHECK = 8, 16
_FIRST_RECHECK = 128
_MOST_VERDICTS = 32


class _Checked(NamedTuple):
    verdict: Verdict
    ranges: list[tuple[float, float]]  # for each size of the arguments, the least and the most that it holds for
    lasts_until: int  # a call of the module

    def covers(self, sizes: list[int]) -> bool:
        return all(least <= size <= most for size, (least, most) in zip(sizes, self.ranges, strict=True))


class Verdicts:
    def __init__(self) -> None:
        self._checked: dict[Hashable, _Checked] = {}
        self._check_count = 0
        self._statistics: set[int] = set()  # keys of buffers whose changes don't matter

    def verdict_for(
        self, request: Request, changes: dict[int, int], call: int, is_well_known: bool, check: Callable[[], Verdict]
    ) -> Verdict:
        """`changes` says by key how often each steady tensor of the model has changed."""
        sizes, matches = [size for form in request.forms for size in form.shape], _row_matches(request)
        known = self._checked.get(key := self._key(request, changes, matches))
        if known and known.covers(sizes) and call < known.lasts_until:
            return known.verdict
        if self._check_count >= _FREE_CHECKS + call // _CALLS_PER_CHECK:
            raise Doubt("its attributes, its buffers or the form of its arguments keep changing")
        self._check_count += 1
        self._checked.pop(key, None)
        verdict = check()
        self._statistics |= verdict.statistics

        # Fewer rows were a part of the check. Well-known code treats all sizes alike, and other code may not.
        ranges: list[tuple[float, float]] = [
            (0, math.inf) if is_well_known else (0 if match == verdict.dim else size, size)
            for size, match in zip(sizes, matches, strict=True)
        ]
        if known and known.verdict.dim == verdict.dim:
            ranges = [(min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(ranges, known.ranges, strict=True)]
        lasts_until = 0 if verdict.is_provisional else max(_FIRST_RECHECK, 4 * call)
        self._checked = dict(list(self._checked.items())[-_MOST_VERDICTS:])
        self._checked[self._key(request, changes, matches)] = _Checked(verdict, ranges, lasts_until)
        return verdict

    def _key(self, request: Request, changes: dict[int, int], matches: list[int | None]) -> Hashable:
        state = sum(count for key, count in changes.items() if key not in self._statistics)
        kinds = (form._replace(shape=(len(form.shape),)) for form in request.forms)
        return request.model, request.arguments, request.conditions, state, *kinds, *matches


def _row_matches(request: Request) -> list[int | None]:
    """For each size of the arguments: its dimension, if it would count as the rows in a division along that."""
    shapes = [form.shape for form in request.forms]
    counts = {dim: next((shape[dim] for shape in shapes if len(shape) > dim), 0) for dim in (0, 1)}
    return [dim if size == counts.get(dim) else None for shape in shapes for dim, size in enumerate(shape)]
