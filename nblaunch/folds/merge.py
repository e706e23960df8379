"""Bring the folds' in-place changes to a variable into the notebook, if no two of them touch the same place."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from nblaunch.shipping.side_effects import class_data


class Ambiguous(Exception):
    pass


class _Merger:
    def __init__(self, same: Callable[[Any, Any], bool]) -> None:
        self.edits: list[Callable[[], object]] = []
        self._same = same
        self._claimed_keys: set[tuple[int, Hashable]] = set()
        self._claimed_elements: dict[Hashable, Any] = {}
        self._defaults: dict[tuple[int, Hashable], Any] = {}

    def add(self, original: Any, copy: Any) -> None:
        if isinstance(original, type) and isinstance(copy, SimpleNamespace):
            self._entries(original, class_data(original), vars(copy), setattr)
        elif type(original) is not type(copy) or isinstance(original, (torch.nn.Module, torch.optim.Optimizer)):
            raise Ambiguous
        elif isinstance(original, (np.ndarray, torch.Tensor)):
            self._array(original, copy)
        elif hasattr(type(original), "iloc"):
            self._frame(original, copy)
        elif isinstance(original, list) and len(copy) >= len(original):
            self._entries(original, dict(enumerate(original)), dict(enumerate(copy[: len(original)])), operator.setitem)
            self.edits.append(functools.partial(original.extend, copy[len(original) :]))
        elif isinstance(original, set) and original <= copy:
            self.edits.append(functools.partial(original.update, copy))
        elif isinstance(original, dict):
            self._entries(original, original, copy, operator.setitem)
        elif _has_attributes(original):
            self._entries(original, vars(original), vars(copy), setattr)
        else:
            raise Ambiguous

    def _entries(self, owner: Any, before: dict[Any, Any], after: dict[Any, Any], put: Callable[..., None]) -> None:
        if before.keys() - after.keys():
            raise Ambiguous
        for key, value in after.items():
            place = id(owner), key
            if key in before and self._same(before[key], value):
                continue
            if key in before and type(value) is type(before[key]) and _is_container(value):
                self.add(before[key], value)
            elif isinstance(owner, defaultdict) and owner.default_factory is type(value) and _is_container(value):
                if place not in self._defaults:  # as in scores["accuracy"].append(...)
                    self._defaults[place] = type(value)()
                    self.edits.append(functools.partial(put, owner, key, self._defaults[place]))
                self.add(self._defaults[place], value)
            elif place in self._claimed_keys:
                raise Ambiguous
            else:
                self._claimed_keys.add(place)
                self.edits.append(functools.partial(put, owner, key, value))

    def _claim(self, place: Hashable, changed: Any) -> None:
        claimed = self._claimed_elements.setdefault(place, changed & False)
        if (claimed & changed).any():  # even with equal values: `total += 1` gives those
            raise Ambiguous
        claimed |= changed

    def _array(self, original: Any, copy: Any) -> None:
        if (original.shape, original.dtype) != (copy.shape, copy.dtype):
            raise Ambiguous
        if isinstance(original, torch.Tensor):
            target, copy = original.data, copy.detach().to(original.device)
        else:
            target = original
        changed = (target != copy) & ((target == target) | (copy == copy))  # NaN to NaN is no change
        self._claim(id(original), changed)
        self.edits.append(functools.partial(operator.setitem, target, changed, copy[changed]))

    def _frame(self, original: Any, copy: Any) -> None:
        before, after = (each if each.ndim == 2 else each.to_frame(0) for each in (original, copy))
        if not (before.index.equals(after.index) and after.columns.is_unique and set(before) <= set(after)):
            raise Ambiguous
        for name in after:
            changed = after[name].notna()
            if name in before:
                changed = (
                    before[name].astype(object).where(before[name].notna(), None).to_numpy()
                    != after[name].astype(object).where(changed, None).to_numpy()
                )
            if (changed := np.array(changed, bool)).any():
                self._claim((id(original), name), changed)
                place = (changed, name) if original.ndim == 2 else changed
                self.edits.append(functools.partial(operator.setitem, original.loc, place, after[name][changed].array))


def _has_attributes(value: object) -> bool:
    return isinstance(value, SimpleNamespace) or (type(value).__module__ == "__main__" and hasattr(value, "__dict__"))


def _is_container(value: object) -> bool:
    kinds = (list, dict, set, np.ndarray, torch.Tensor, torch.nn.Module)
    return isinstance(value, kinds) or hasattr(type(value), "iloc") or _has_attributes(value)


def merge(original: object, copies: Iterable[object], same: Callable[[Any, Any], bool]) -> bool:
    """Appended items keep the order of the copies. Nothing is changed unless all of it can be."""
    merger = _Merger(same)
    try:
        for copy in copies:
            merger.add(original, copy)
    except Ambiguous:
        return False
    for edit in merger.edits:
        edit()
    return True
