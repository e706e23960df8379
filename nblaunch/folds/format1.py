"""Format 1 of `resume` has a copy of each variable that a fold changed. This finds the changes in those copies."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from nblaunch.folds.inputs import Inputs, digest
from nblaunch.shipping.arrays import alias, is_dense
from nblaunch.shipping.changes import Change, Kind, Mark, Updates
from nblaunch.shipping.kinds import holds_only_attributes, is_frame


def changes_from_copies(copies: dict[str, Any], inputs: Inputs) -> list[Change]:
    before = {name: inputs.variables[name] for name in copies if name in inputs.variables}
    return list(_Comparison(inputs).of_places(Kind.ENTRIES, inputs.namespace, before, copies))


class _Comparison:
    def __init__(self, inputs: Inputs) -> None:
        self._pickler, self._compared = inputs.pickler, set[int]()

    def of_places(self, kind: Kind, owner: Any, before: dict[Any, Any], after: dict[Any, Any]) -> Iterator[Change]:
        updates: Updates = [(place, Mark.REMOVED) for place in before if place not in after]
        for place, value in after.items():
            if place in before and digest(self._pickler, before[place]) == digest(self._pickler, value):
                continue
            if place in before and (inner := self._in_place(before[place], value)) is not None:
                yield from inner
            else:
                updates.append((place, value))
        if updates:
            yield Change(kind, owner, updates, len(before) if kind is Kind.ITEMS else None)

    def _in_place(self, original: Any, copy: Any) -> list[Change] | None:
        """None if the copy can't be the original after a change."""
        is_class = isinstance(original, type) and type(copy) is SimpleNamespace
        if not (is_class or type(original) is type(copy)):
            return None
        if id(original) in self._compared:
            return []
        self._compared.add(id(original))
        found = self._changes(original, copy)
        if found is None:
            self._compared.remove(id(original))
        return None if found is None else list(found)

    def _changes(self, original: Any, copy: Any) -> Iterator[Change] | list[Change] | None:
        if isinstance(original, type):
            known = {name: vars(original)[name] for name in vars(copy) if name in vars(original)}
            return self.of_places(Kind.ATTRIBUTES, original, known, vars(copy))
        if isinstance(original, (np.ndarray, torch.Tensor)):
            if (original.shape, original.dtype) != (copy.shape, copy.dtype):
                return None
            if is_dense(original):
                return [Change(Kind.ELEMENTS, original, [(Mark.ALL, alias(copy))])]
            is_of_objects = original.dtype == object
            return (
                self.of_places(Kind.CELLS, original, *(dict(enumerate(np.ravel(each))) for each in (original, copy)))
                if is_of_objects
                else None
            )
        if is_frame(original):
            return [Change(Kind.FRAME, original, [(Mark.ALL, copy)])]
        if isinstance(original, list) and len(copy) >= (size := len(original)):
            tail = [Change(Kind.ITEMS, original, [(Mark.TAIL, copy[size:])], size)] * (len(copy) > size)
            return [
                *self.of_places(Kind.ITEMS, original, dict(enumerate(original)), dict(enumerate(copy[:size]))),
                *tail,
            ]
        if isinstance(original, set):
            return self.of_places(Kind.MEMBERS, original, dict.fromkeys(original), dict.fromkeys(copy))
        if isinstance(original, dict):
            return self.of_places(Kind.ENTRIES, original, dict(original), dict(copy))
        is_record = type(original).__module__ == "__main__" and holds_only_attributes(type(original))
        if (is_record or type(original) is SimpleNamespace) and not isinstance(original, torch.nn.Module):
            return self.of_places(Kind.ATTRIBUTES, original, vars(original), vars(copy))
        return None
