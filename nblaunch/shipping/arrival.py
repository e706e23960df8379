"""Unpack a shipment in a rank."""

from __future__ import annotations

import linecache
from collections.abc import Collection, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch

from nblaunch.events import Parcel
from nblaunch.shipping.memory import Incoming
from nblaunch.shipping.parcel import Reader
from nblaunch.shipping.randomness import RandomState
from nblaunch.shipping.reloads import reload_like_the_notebook
from nblaunch.shipping.settings import apply_settings
from nblaunch.shipping.shipment import Ambience
from nblaunch.shipping.work import Work


class Arrival(NamedTuple):
    work: Work
    namespace: dict[str, Any]
    objects: dict[int, Any]  # by the number that the notebook knows them by
    memory: Incoming
    random_state: RandomState | None
    free_number: int
    delivered: list[str]  # the names that the shipment bound or dropped
    updated: list[Any]  # the earlier objects that it changed


def unpack(parcel: Parcel, namespace: dict[str, Any], device: torch.device, earlier: dict[int, Any]) -> Arrival:
    """Fill `namespace`, and make this process like the notebook's."""
    reader = Reader(parcel, namespace, earlier, device=device, shared=True)
    ambience: Ambience = reader.load("ambience")
    changes = reader.load("writes") if "writes" in reader.pickles else []
    reader.objects.clear()
    for filename, lines in ambience.sources.items():
        linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    if ambience.script:
        namespace["__file__"] = ambience.script
    reload_like_the_notebook(ambience.reloaded)
    for name in ambience.imports:
        import_module(name)
    work, _, other_changes, extras, definitions = reader.load("work")
    namespace.update(definitions)
    for name in ambience.deleted:
        namespace.setdefault(name, None)
    for name in ambience.dropped:
        namespace.pop(name, None)
    apply_settings(ambience.settings)
    for each in (*changes, *other_changes, *extras):
        each.apply()
    return Arrival(
        work,
        namespace,
        reader.objects,
        reader.memory,
        ambience.random_state,
        free_number=max(reader.objects) + 1,
        delivered=[*ambience.delivered, *ambience.dropped],
        updated=[*(change.target for change in (*changes, *other_changes)), *_parts_of(ambience.reloaded, earlier)],
    )


def _parts_of(modules: Collection[str], objects: dict[int, Any]) -> Iterator[Any]:
    for each in objects.values() if modules else ():
        if isinstance(each, (ModuleType, type)) and getattr(each, "__module__", each.__name__) in modules:
            yield each
