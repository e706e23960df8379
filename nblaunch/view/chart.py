"""The curves of `nblaunch.log`, as one SVG image that reads on light and on dark."""

from __future__ import annotations

import html
import math
import re
from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from typing import NamedTuple

from nblaunch import phrases
from nblaunch.run.curves import Curve, Point

MOST_CHARTS = 12
_MOST_POINTS = 4000  # in the whole image
_MOST_CURVES = 8
_COLUMNS, _WIDTH, _HEIGHT, _LEGEND = 3, 290, 170, 20
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 276, 26, 138
_INK = "#858585"
_COLOURS = ("#2f81f7", "#e8710a", "#22994d", "#d6409f", "#9467e0", "#1a9fae", "#b58900", "#e0454f")
_DASHES = ("none", "6 2", "2 2", "8 2 2 2")


def _clamped(value: float) -> float:
    return max(-1e307, min(value, 1e307))  # so that no difference overflows


class _Axis(NamedTuple):
    low: float
    high: float
    start: int
    end: int

    @staticmethod
    def over(values: list[float], start: int, end: int) -> _Axis:
        low, high = (_clamped(min(values)), _clamped(max(values))) if values else (0, 1)
        margin = 0 if high / 2 - low / 2 > max(abs(high) * 1e-9, 1e-300) else abs(high) / 10 + (abs(high) < 1e-290)
        return _Axis(low - margin, high + margin, start, end)

    def pixel(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        rough = (self.high - self.low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
        return [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)]


def draw(curves: Mapping[str, Mapping[int, Curve]], noun: str = "rank") -> str:
    charts = list(islice(curves.items(), MOST_CHARTS))
    all_ranks = sorted({rank for _, by_rank in charts for rank in by_rank})
    ranks = all_ranks[:_MOST_CURVES]
    most_points = max(40, _MOST_POINTS // (len(charts) * len(ranks)))
    parts = []
    for index, (name, by_rank) in enumerate(charts):
        points = {
            style: _thinned(by_rank[rank].points(), most_points) for style, rank in enumerate(ranks) if rank in by_rank
        }
        row, column = divmod(index, _COLUMNS)
        parts.append(f'<g transform="translate({column * _WIDTH} {row * _HEIGHT})">{"".join(_chart(name, points))}</g>')
    height = math.ceil(len(charts) / _COLUMNS) * _HEIGHT
    legend = list(_legend(ranks, all_ranks, len(curves) - len(charts), height + 10, noun))
    width = max(min(len(charts), _COLUMNS) * _WIDTH, _LEFT + 70 * (len(ranks) + 2 * (len(legend) > len(ranks))))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height + _LEGEND}" '
        f'viewBox="0 0 {width} {height + _LEGEND}" font-family="sans-serif" font-size="11" fill="{_INK}" role="img">'
        f"{''.join(parts + legend)}</svg>"
    )


def _thinned(points: list[Point], most: int) -> list[Point]:
    if len(points) <= most:
        return points
    coarse = Curve(most_buckets=most // 4 * 2)
    for point in points:
        coarse.add(*point)
    return coarse.points()


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    printable = re.sub(r"[\x00-\x1f]", " ", text)
    return f'<text x="{x}" y="{y}" {attributes}>{html.escape(printable)}</text>'


def _stroke(style: int) -> str:
    return (
        f'fill="none" stroke="{_COLOURS[style]}" stroke-width="1.5" stroke-dasharray="{_DASHES[style % len(_DASHES)]}"'
    )


def _label(value: float) -> str:
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if 1e4 <= abs(value) < 1e9 and abs(value) >= unit:
            return f"{value / unit:.6g}{suffix}"
    return f"{value:.6g}"


def _chart(name: str, curves: Mapping[int, list[Point]]) -> Iterator[str]:
    points = [point for curve in curves.values() for point in curve]
    x = _Axis.over([point.step for point in points], _LEFT, _RIGHT)
    y = _Axis.over([point.value for point in points if math.isfinite(point.value)], _BOTTOM, _TOP)
    yield _text(_LEFT, 14, name[:28], 'font-size="12" font-weight="bold"')
    for tick in y.ticks():
        yield f'<path d="M{_LEFT} {y.pixel(tick)}H{_RIGHT}" stroke="{_INK}" opacity=".2"/>'
        yield _text(_LEFT - 6, y.pixel(tick) + 4, _label(tick), 'text-anchor="end"')
    whole_steps = all(point.step == int(point.step) for point in points)
    for tick in (tick for tick in x.ticks() if tick == int(tick) or not whole_steps):
        yield f'<path d="M{x.pixel(tick)} {_BOTTOM}v4" stroke="{_INK}"/>'
        yield _text(x.pixel(tick), _BOTTOM + 16, _label(tick), 'text-anchor="middle"')
    yield f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="{_INK}"/>'
    yield _text(_RIGHT, _BOTTOM + 28, "step", 'text-anchor="end"')
    for style, curve in curves.items():
        yield from _curve(curve, style, x, y)
    if odd := sorted({str(point.value).replace("nan", "NaN") for point in points if not math.isfinite(point.value)}):
        yield _text(_RIGHT, 14, f"✕ {', '.join(odd)}", 'text-anchor="end" fill="#e0454f" font-weight="bold"')


def _curve(points: list[Point], style: int, x: _Axis, y: _Axis) -> Iterator[str]:
    for is_finite, group in groupby(points, lambda point: math.isfinite(point.value)):
        run = list(group)
        if not is_finite:
            crosses = (
                f"M{x.pixel(step) - 3:.0f} {(_BOTTOM if value < 0 else _TOP) - 3}l6 6m0-6l-6 6" for step, value in run
            )
            yield f'<path d="{"".join(dict.fromkeys(crosses))}" stroke="{_COLOURS[style]}"/>'
        elif len(run) == 1:
            yield f'<circle cx="{x.pixel(run[0].step)}" cy="{y.pixel(run[0].value)}" r="2.5" fill="{_COLOURS[style]}"/>'
        else:
            path = " ".join(f"{x.pixel(step):g},{y.pixel(value):g}" for step, value in run)
            yield f'<polyline points="{path}" {_stroke(style)} stroke-linejoin="round"/>'


def _legend(ranks: list[int], all_ranks: list[int], charts_left_out: int, y: int, noun: str) -> Iterator[str]:
    for style, rank in enumerate(ranks):
        x = _LEFT + 70 * style
        yield f'<path d="M{x} {y - 4}h18" {_stroke(style)}/>{_text(x + 22, y, f"{noun} {rank}")}'
    left_out = [
        phrases.count(count, what)
        for count, what in ((len(all_ranks) - len(ranks), noun), (charts_left_out, "metric"))
        if count
    ]
    if left_out:
        yield _text(_LEFT + 70 * len(ranks), y, f"{', '.join(left_out)} not drawn")
