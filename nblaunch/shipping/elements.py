"""Combine versions of an array or a frame, element by element. Where they clash, the earliest stands."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from nblaunch.shipping.arrays import flat_bytes

Pair = tuple[Any, Any]  # what a worker started from, and what it made of that
Equal = Callable[[Any, Any], bool]


class Combined(NamedTuple):
    value: Any
    clashes: bool  # two gave one element different values
    repeats: bool  # two gave one element the same value


def _rows_of_bytes(array: Any) -> np.ndarray[Any, Any]:
    """A row for each element. Unlike values, bytes are equal for NaN, and there for every dtype."""
    size, data = array.itemsize, flat_bytes(array)
    word = next(width for width in (8, 4, 2, 1) if size % width == 0)
    return data.view(f"u{word}").reshape(-1, size // word)


def combine_arrays(start: Any, versions: list[Pair]) -> Combined | None:
    """None if they don't have the same shape and type."""
    if any((tuple(each.shape), each.dtype) != (tuple(start.shape), start.dtype) for pair in versions for each in pair):
        return None
    merged = _rows_of_bytes(start).copy()
    claimed, clashes, repeats = np.zeros(len(merged), bool), False, False
    for before, version in versions:
        rows = _rows_of_bytes(version)
        changed = (rows != _rows_of_bytes(before)).any(1)
        if (contested := changed & claimed).any():
            differing = (contested & (rows != merged).any(1)).sum()
            clashes, repeats = clashes or differing > 0, repeats or differing < contested.sum()
        np.copyto(merged, rows, where=(changed & ~claimed)[:, None])
        claimed |= changed
    data = merged.reshape(-1).view(np.uint8)
    value = torch.from_numpy(data).view(start.dtype) if isinstance(start, torch.Tensor) else data.view(start.dtype)
    return Combined(value.reshape(tuple(start.shape)), clashes, repeats)


def combine_frames(start: Any, versions: list[Pair], equal: Equal) -> Combined | None:
    """New rows and columns combine too. None if one version dropped, renamed or reordered some."""
    is_series = start.ndim == 1
    if is_series:
        name, start, versions = start.name, start.to_frame(0), [(a.to_frame(0), b.to_frame(0)) for a, b in versions]
    if not all(_extends(version, before) for before, version in versions):
        return None
    index, columns = start.index, start.columns
    for _, version in versions:
        index, columns = _with_new_labels(index, version.index), _with_new_labels(columns, version.columns)
    if not index.is_unique and not all(version.index.equals(index) for _, version in versions):
        return None
    combined = [_combine_column(label, index, start, versions, equal) for label in columns]
    frame = sys.modules["pandas"].concat([each.value for each in combined], axis=1) if combined else start.iloc[:, :0]
    frame = frame.reindex(range(len(index))).set_axis(index).set_axis(columns, axis=1)
    frame.attrs = {key: value for each in (start, *(b for _, b in versions)) for key, value in each.attrs.items()}
    value = frame[0].rename(name) if is_series else frame
    return Combined(value, any(each.clashes for each in combined), any(each.repeats for each in combined))


def _extends(version: Any, before: Any) -> bool:
    has_the_rows = version.index[: len(before)].equals(before.index) or not len(before)
    return has_the_rows and version.columns.is_unique and bool(before.columns.isin(version.columns).all())


def _with_new_labels(labels: Any, others: Any) -> Any:
    if not len(labels) or labels.equals(others):
        return others
    new = others[~others.isin(labels)]
    return labels.append(new) if len(new) else labels


def _combine_column(label: Any, index: Any, start: Any, versions: list[Pair], equal: Equal) -> Combined:
    def column(frame: Any) -> Any:
        """Indexed by position in the result."""
        rows = np.arange(len(index)) if frame.index.equals(index) else index.get_indexer(frame.index)
        return frame[label].set_axis(rows)

    pieces, rest = [], column(start) if label in start.columns else None
    claimed, values, clashes, repeats = np.zeros(len(index), bool), np.empty(len(index), object), False, False
    for before, version in (pair for pair in versions if label in pair[1].columns):
        now = column(version)
        changed = now.notna().to_numpy().copy()
        if label in before.columns:
            changed[: len(before)] = ~_same_cells(before[label], now.iloc[: len(before)], equal)
        if label not in before.columns or before[label].dtype != now.dtype:
            rest = now if rest is None or len(now) >= len(rest) else rest  # the column is of this type from now on
        piece = now[changed]
        taken, cells = claimed[piece.index], piece.to_numpy(object)
        same = [equal(old, new) for old, new in zip(values[piece.index[taken]], cells[taken], strict=True)]
        clashes, repeats = clashes or not all(same), repeats or any(same)
        pieces.append(piece[~taken])
        values[pieces[-1].index], claimed[piece.index] = cells[~taken], True
    assert rest is not None
    pieces = [piece for piece in (rest[~claimed[rest.index]], *pieces) if len(piece)]
    return Combined(sys.modules["pandas"].concat(pieces).sort_index() if pieces else rest, clashes, repeats)


def _same_cells(one: Any, other: Any, equal: Equal) -> np.ndarray[Any, Any]:
    missing = one.isna().to_numpy(), other.isna().to_numpy()
    same: np.ndarray[Any, Any] = missing[0] & missing[1]
    present = ~(missing[0] | missing[1])
    a, b = one.to_numpy()[present], other.to_numpy()[present]
    if a.dtype.kind in "biufc" and b.dtype.kind in "biufc":
        same[present] = a == b
    else:
        same[present] = list(map(equal, one.to_numpy(object)[present], other.to_numpy(object)[present]))
    return same
