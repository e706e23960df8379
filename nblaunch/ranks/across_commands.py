"""Meetings and locks where each machine has a command of its own, so that only torch's store joins them."""

from __future__ import annotations

import itertools
import math
import os
import pickle
import time
from collections.abc import Callable
from typing import Any

from nblaunch.errors import PeerLeft
from nblaunch.events import Parcel
from nblaunch.ranks.context import current, rank, world_size
from nblaunch.system import anonymous_file

_CHUNK_BYTES = 4 * 2**20  # the store refuses values over 8 MB
_DEPOSIT_PATIENCE_S = 60

_meetings = itertools.count()


def _store() -> Any:
    context = current()
    return context.default_group.store if context and context.independent and context.default_group else None


def _wait_until(condition: Callable[[], bool], patience_s: float = math.inf) -> None:
    # Polled, since the store's own wait can't be interrupted.
    started = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - started) > patience_s:
            raise PeerLeft("A rank on another machine didn't come.")
        time.sleep(min(0.05, 0.0002 + waited / 10))


def _put(key: str, operation: str, parcel: Parcel | None) -> None:
    if parcel:
        for start in range(0, parcel.size, _CHUNK_BYTES):
            _store().set(f"{key}/{start}", os.pread(parcel.file.fileno(), _CHUNK_BYTES, start))
    _store().set(key, pickle.dumps((operation, parcel and parcel[1:])))


def _get_all(prefix: str, patience_s: float) -> list[tuple[str, Parcel | None]]:
    store, keys = _store(), [f"{prefix}/{each}" for each in range(world_size())]
    _wait_until(lambda: store.check(keys), patience_s)
    found, used = [], list(keys)
    for key in keys:
        operation, layout = pickle.loads(store.get(key))
        parcel = Parcel(anonymous_file(), *layout) if layout else None
        if parcel:
            chunks = [f"{key}/{start}" for start in range(0, parcel.size, _CHUNK_BYTES)]
            parcel.file.writelines(map(store.get, chunks))
            used += chunks
        found.append((operation, parcel))
    if store.add(f"{prefix}/read", 1) == world_size():
        for key in (*used, f"{prefix}/read"):
            store.delete_key(key)
    return found


def meet(operation: str, contribution: Parcel | None) -> list[Parcel | None]:
    prefix = f"meeting/{next(_meetings)}"
    _put(f"{prefix}/{rank()}", operation, contribution)
    found = _get_all(prefix, math.inf)
    if len(operations := {each for each, _ in found}) > 1:
        raise RuntimeError(f"The ranks are in different collectives: {', '.join(sorted(operations))}.")
    return [parcel for _, parcel in found]


def deposit(shards: Parcel) -> None:
    _put(f"shards/{rank()}", "", shards)


def collect() -> list[Parcel]:
    return [parcel for _, parcel in _get_all("shards", _DEPOSIT_PATIENCE_S) if parcel]


def acquire(name: str) -> None:
    if store := _store():
        _wait_until(lambda: store.compare_set(f"lock/{name}", "", str(rank())) == str(rank()).encode())


def release(name: str) -> None:
    if store := _store():
        store.compare_set(f"lock/{name}", str(rank()), "")
