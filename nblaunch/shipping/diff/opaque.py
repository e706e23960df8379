"""Changes to objects that are known only by how they pickle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nblaunch.shipping.changes import Change, Kind, Mark, Updates, attributes_of, is_blank
from nblaunch.shipping.diff.arrays import Data
from nblaunch.shipping.diff.aspect import Aspect, Identities
from nblaunch.shipping.kinds import holds_only_attributes, is_frame
from nblaunch.shipping.memory import Incoming
from nblaunch.shipping.pickler import LOOKUPS, Comparer, Reduction

_SMALL = frozenset({int, float, bool, str, type(None)})


class _Attribute(NamedTuple):
    value: Any
    digest: object  # None if it can't be pickled
    is_blank: bool


class _Remembered(NamedTuple):
    recipe: object
    state: dict[Any, object]  # a digest for each key, or one for Mark.ALL
    attributes: dict[str, _Attribute]
    parts: list[object]  # the numbered objects in its pickle
    memory: Incoming | None  # held for as long as the digests refer to it


class Pickles(Aspect):
    def __init__(self, identities: Identities, data: Data, namespace: dict[str, Any]) -> None:
        super().__init__(identities)
        self._data, self._pickler = data, Comparer(namespace, data.summarize, identities.numbers)
        self.counterparts = self._pickler.counterparts
        self.unreadable: list[object] = []  # they pickled when they came, and no longer do

    def parts_of(self, key: int) -> list[object]:
        """A native object may hide them from the garbage collector."""
        return remembered.parts if (remembered := self._before.get(key)) else []

    def _remember(self, values: list[Any]) -> Iterable[_Remembered | None]:
        return (described[1] if described else None for described in map(self._describe, values))

    def _compare(self, value: Any, before: _Remembered | None) -> Iterator[Change]:
        if before is None or id(value) in self._identities.replaced:
            return
        if not (described := self._describe(value)):
            self.unreadable.append(value)
            return
        reduction, now = described
        if (now.recipe, now.state) == (before.recipe, before.state):
            return
        is_array = isinstance(value, np.ndarray)
        if is_frame(value):
            yield Change(Kind.FRAME, value, [(Mark.ALL, value.copy(deep=False))])
        elif now.recipe == before.recipe and reduction.state is not None and not is_array:
            updates = _differences(before.state, now.state, reduction.state)
            yield Change(Kind.STATE, value, updates, _touched(before, now, updates))
        elif not (reduction.items or reduction.entries) and (is_array or holds_only_attributes(type(value))):
            updates = [(Mark.ALL, (reduction.make, reduction.arguments, reduction.state, reduction.setter))]
            yield Change(Kind.RECIPE, value, updates, _touched(before, now, updates))
        else:
            self._identities.replace(value)

    def _describe(self, value: object) -> tuple[Reduction, _Remembered] | None:
        self._data.last_used = None
        self._pickler.losses.clear()
        self._pickler.referred_to = found = list[object]()
        held = {} if is_frame(value) else attributes_of(value)  # first, since looking may create the dict
        try:
            reduced = self._pickler.reduction(value)
            if isinstance(reduced, str) or reduced[0] in LOOKUPS:  # each process has its own
                return None
            reduction = Reduction(*reduced)
            make, arguments, state, items, entries, _ = reduction
            recipe = self._digest((make, arguments, list(items or ()), list(entries or ())))
            is_keyed = type(state) is dict and all(type(key) is str for key in state)
            parts = state if is_keyed else {Mark.ALL: state}
            digests = {key: self._digest(part) for key, part in parts.items()}
        except Exception:
            return None
        attributes = {
            name: _Attribute(each, digests[name] if parts.get(name, self) is each else self._try(each), is_blank(each))
            for name, each in held.items()
        }
        self._pickler.memo = {}  # which would keep the last value alive
        return reduction, _Remembered(recipe, digests, attributes, found, self._data.last_used)

    def _digest(self, value: object) -> object:
        if type(value) in _SMALL:
            return type(value), str(value) if type(value) is float else value
        return self._pickler.persistent_id(value) or self._pickler.pickled(value).digest()

    def _try(self, value: object) -> object:
        self._pickler.losses.clear()
        try:
            digest = self._digest(value)
        except Exception:
            return None
        return None if self._pickler.losses else digest


def _differences(before: dict[Any, object], now: dict[Any, object], state: Any) -> Updates:
    if Mark.ALL in now or Mark.ALL in before:
        return [(Mark.ALL, state)]
    updates = [(key, state[key]) for key, digest in now.items() if before.get(key) != digest]
    return [*((key, Mark.REMOVED) for key in before if key not in now), *updates]


def _touched(before: _Remembered, now: _Remembered, updates: Updates) -> dict[str, bool]:
    """The attributes that changed, each with whether it came blank."""
    # State that isn't simply an attribute may have been read out of a native handle, which shows no change itself.
    is_derived = any(
        value is not Mark.REMOVED and (place not in now.attributes or now.attributes[place].value is not value)
        for place, value in updates
    )
    touched = {}
    for name in {**before.attributes, **now.attributes}:
        old, new = before.attributes.get(name), now.attributes.get(name)
        if not (old and new) or old.digest != new.digest or (not new.digest and (is_derived or old[0] is not new[0])):
            touched[name] = old is None or old.is_blank
    return touched
