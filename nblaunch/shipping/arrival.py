"""Unpack a shipment in a rank."""

from __future__ import annotations

import linecache
from importlib import import_module
from typing import Any, NamedTuple

import torch

from nblaunch.events import Parcel
from nblaunch.shipping.memory import Incoming
from nblaunch.shipping.outbound import Ambience
from nblaunch.shipping.parcel import Reader
from nblaunch.shipping.randomness import RandomState
from nblaunch.shipping.settings import apply_settings
from nblaunch.shipping.work import Work


class Arrival(NamedTuple):
    work: Work
    namespace: dict[str, Any]
    objects: dict[int, Any]  # by the number that the notebook knows them by
    memory: Incoming
    random_state: RandomState


def unpack(parcel: Parcel, namespace: dict[str, Any], device: torch.device) -> Arrival:
    """Fill `namespace`, and make this process like the notebook's."""
    reader = Reader(parcel, namespace, device=device, shared=True)
    ambience: Ambience = reader.load("ambience")
    reader.objects.clear()
    for filename, lines in ambience.sources.items():
        linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    if ambience.script:
        namespace["__file__"] = ambience.script
    for name in ambience.imports:
        import_module(name)
    work, _, extras, definitions = reader.load("work")
    namespace.update(definitions)
    for name in ambience.deleted:
        namespace.setdefault(name, None)
    apply_settings(ambience.settings)
    for extra in extras:
        extra.apply()
    return Arrival(work, namespace, reader.objects, reader.memory, ambience.random_state)
