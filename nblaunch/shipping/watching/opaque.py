"""Changes to objects that are known only by how they pickle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from nblaunch.shipping import changes
from nblaunch.shipping.changes import Change
from nblaunch.shipping.kinds import holds_only_attributes
from nblaunch.shipping.pickler import Pickler
from nblaunch.shipping.watching.aspect import Aspect, Identities


class Pickles(Aspect):
    def __init__(self, identities: Identities, pickler: Pickler) -> None:
        super().__init__(identities)
        self._pickler = pickler

    def _remember(self, values: list[Any]) -> Iterable[tuple[bytes, ...] | None]:
        return (reduced[1] if reduced else None for reduced in map(self._reduce, values))

    def _compare(self, value: Any, before: tuple[bytes, ...] | None) -> Iterator[Change]:
        reduced = self._reduce(value) if before and id(value) not in self._identities.replaced else None
        if before is None or (reduced and reduced[1] == before):
            return
        if reduced is None:
            self._identities.replace(value)
            return
        (make, arguments, state, setter, has_items), digests = reduced
        is_array = isinstance(value, np.ndarray)
        if digests[0] == before[0] and state is not None and not is_array:
            yield Change(changes.set_state, value, (state, setter))
        elif not has_items and (is_array or holds_only_attributes(type(value))):
            yield Change(changes.become, value, (make, arguments, state, setter))
        else:
            self._identities.replace(value)

    def _reduce(self, value: object) -> tuple[tuple[Any, ...], tuple[bytes, ...]] | None:
        """How the object would be built and its state, and a digest of each."""
        try:
            reduction = self._pickler.reduction(value)
            if isinstance(reduction, str):
                return None
            make, arguments, state, items, entries, setter = (*reduction, None, None, None, None)[:6]
            parts = (make, arguments, list(items or ()), list(entries or ())), state
            return (make, arguments, state, setter, items or entries), tuple(map(self._digest, parts))
        except Exception:
            return None

    def _digest(self, value: object) -> bytes:
        pickled = self._pickler.pickled(value)
        return xxhash.xxh3_128_digest(pickled.body + repr(pickled.buffers).encode())
