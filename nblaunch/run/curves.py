"""A metric's points, thinned as they come so that drawing costs the same for any number of them."""

from __future__ import annotations

import math
from typing import NamedTuple


class Point(NamedTuple):
    step: float
    value: float


class Curve:
    """Each bucket keeps its lowest and highest point, so no spike is lost, and one that isn't finite."""

    def __init__(self, most_buckets: int = 200) -> None:
        self._most_buckets = most_buckets
        self.count = 0
        self._bucket_size = 1
        self._buckets: list[list[Point]] = []

    def add(self, step: float, value: float) -> None:
        point = Point(step, value)
        if self.count == 0:
            self._first = point
        if self.count % self._bucket_size:
            self._buckets[-1] = _extremes([*self._buckets[-1], point])
        else:
            if len(self._buckets) == self._most_buckets:
                pairs = zip(self._buckets[::2], self._buckets[1::2], strict=True)
                self._buckets = [_extremes(left + right) for left, right in pairs]
                self._bucket_size *= 2
            self._buckets.append([point])
        self._last = point
        self.count += 1

    def points(self) -> list[Point]:
        kept = [self._first, *(point for bucket in self._buckets for point in bucket), self._last]
        return list({id(point): point for point in kept}.values())


def _extremes(points: list[Point]) -> list[Point]:
    finite = [point for point in points if math.isfinite(point.value)]
    kept = [min(finite, key=lambda point: point.value), max(finite, key=lambda point: point.value)] if finite else []
    kept += [point for point in points if not math.isfinite(point.value)][:1]
    return [point for point in points if any(point is each for each in kept)]
