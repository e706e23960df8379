"""What run_folds returns."""

from __future__ import annotations

import html
import math
import numbers
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

_MOST_ROWS = 30


def scalars_of(value: Any) -> dict[str, Any]:
    """The numbers and short texts in a fold's value, by column name."""
    value = value._asdict() if hasattr(type(value), "_asdict") else value
    if isinstance(value, (tuple, list)) and len(value) <= 10:
        value = dict(enumerate(value))
    found = {}
    for name, item in value.items() if isinstance(value, Mapping) else [("value", value)]:
        if isinstance(item, (np.generic, np.ndarray, torch.Tensor)) and item.ndim == 0:
            item = item.item()
        if isinstance(item, numbers.Real) or (isinstance(item, str) and len(item) <= 40):
            found[str(name)] = item
    return found


class FoldResults(Sequence[Any]):
    """Each fold's value, in fold order. It is None for a fold that didn't finish."""

    def __init__(self, values: list[Any], items: Sequence[Any]) -> None:
        self._values, self._items = values, items

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        return self._values[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (FoldResults, list)) and self._values == list(other)

    @property
    def mean(self) -> dict[str, float]:
        """Of each numeric column, over the folds that have it."""
        return self._summarize(statistics.fmean)

    @property
    def std(self) -> dict[str, float]:
        """The sample standard deviation of each numeric column, as pandas gives it."""
        return self._summarize(lambda values: float(np.std(values, ddof=1)) if len(values) > 1 else math.nan)

    def _rows(self) -> list[dict[str, Any]]:
        return list(map(scalars_of, self._values))

    def _summarize(self, statistic: Callable[[list[float]], float]) -> dict[str, float]:
        columns: dict[str, list[float]] = {}
        for name, value in (cell for row in self._rows() for cell in row.items() if not isinstance(cell[1], str)):
            columns.setdefault(name, []).append(float(value))
        with np.errstate(invalid="ignore"):
            return {name: statistic(values) for name, values in columns.items()}

    def to_frame(self) -> Any:
        """A pandas frame with a row per fold: the settings of items that are dicts, and the values' numbers."""
        import pandas as pd

        settings = [scalars_of(item) if isinstance(item, Mapping) else {} for item in self._items]
        rows = [{**setting, **row} for setting, row in zip(settings, self._rows(), strict=True)]
        return pd.DataFrame(rows, index=pd.RangeIndex(len(rows), name="fold"))

    def _table(self) -> list[list[str]]:
        rows = self._rows()
        columns = list({name: None for row in rows for name in row}) or ["value"]
        labelled = [(str(fold), row) for fold, row in enumerate(rows)]
        if len(rows) > _MOST_ROWS:
            labelled = [*labelled[:10], ("...", {}), *labelled[-10:]]
        labelled += [("mean", self.mean), ("std", self.std)] if self.mean else []
        return [["fold", *columns], *([label, *(_text(row.get(name)) for name in columns)] for label, row in labelled)]

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in table)

    def _repr_html_(self) -> str:
        def cells(row: list[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>"

        head, *body = self._table()
        rows = (cells(row, "th" if row[0] in ("mean", "std") else "td") for row in body)
        return f"<table><thead>{cells(head, 'th')}</thead><tbody>{''.join(rows)}</tbody></table>"

    def oof(self, key: Any = None) -> np.ndarray[Any, Any]:
        """Out-of-fold predictions in row order, from `value[key]` of folds that are (train, valid) index pairs.

        A row that several folds predicted gets their mean, or their most common label. A row that none did gets NaN.
        """
        splits = [_indices(item, fold) for fold, item in enumerate(self._items)]
        parts = [
            (valid, _predictions(value if key is None else value[key], len(valid), fold))
            for fold, (value, (_, valid)) in enumerate(zip(self._values, splits, strict=True))
            if value is not None
        ]
        if not parts:
            raise ValueError("No fold has finished, so there are no predictions.")
        size = 1 + max(int(indices.max(initial=-1)) for split in splits for indices in split)
        return _assemble(np.concatenate([rows for rows, _ in parts]), np.concatenate([each for _, each in parts]), size)


def _text(value: object) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def _indices(item: Any, fold: int) -> list[np.ndarray[Any, Any]]:
    pair = [np.asarray(each) for each in item] if isinstance(item, (tuple, list)) and len(item) == 2 else []
    if not pair or any(each.ndim != 1 or (each.size and each.dtype.kind not in "iub") for each in pair):
        raise ValueError(f"oof() needs folds that are (train, valid) index pairs, and fold {fold}'s item isn't one.")
    return [np.flatnonzero(each) if each.dtype == bool else each.astype(int) for each in pair]


def _predictions(value: Any, count: int, fold: int) -> np.ndarray[Any, Any]:
    if isinstance(value, Mapping):
        raise ValueError(f"Say which entry has the predictions: oof({next(iter(value), 'key')!r}), for example.")
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().float() if value.dtype is torch.bfloat16 else value.detach().cpu()
    predictions = np.asarray(value)
    if predictions.shape[:1] != (count,):
        raise ValueError(f"Fold {fold} has {count} validation rows, but predictions of shape {predictions.shape}.")
    return predictions


def _assemble(rows: Any, predictions: Any, size: int) -> np.ndarray[Any, Any]:
    counts, shape, kind = np.bincount(rows, minlength=size), (size, *predictions.shape[1:]), predictions.dtype.kind
    if kind == "f":
        totals = np.zeros(shape)
        np.add.at(totals, rows, predictions)
        divisors = np.where(counts, counts, np.nan).reshape(-1, *[1] * (totals.ndim - 1))
        return np.asarray(totals / divisors, predictions.dtype)
    whole = (
        np.empty(shape, predictions.dtype)
        if counts.all()
        else np.full(shape, np.nan, float if kind in "iub" else object)
    )
    whole[rows] = predictions
    order = np.argsort(rows, kind="stable")
    for row, votes in enumerate(np.split(predictions[order], np.cumsum(counts)[:-1]) if counts.max() > 1 else ()):
        if len(votes) > 1:
            columns = votes.reshape(len(votes), -1).T
            whole[row] = np.reshape([Counter(column).most_common(1)[0][0] for column in columns], shape[1:])
    return whole


class ByName(Mapping[str, list[Any]]):
    """For each name, its values in fold order. They are read from disk when asked for."""

    def __init__(self, names: list[str], load: Callable[[str], list[Any]]) -> None:
        self._names, self._load = names, load

    def __getitem__(self, name: str) -> list[Any]:
        if name not in self._names:
            raise KeyError(name)
        return self._load(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<by fold: {', '.join(self._names)}>"
