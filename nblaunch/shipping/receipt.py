"""Open a rank's reply in the notebook, and apply it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from nblaunch.events import Parcel
from nblaunch.shipping.devices import gpu_homes, send_home
from nblaunch.shipping.graph import find_paths
from nblaunch.shipping.outbound import Shipment
from nblaunch.shipping.parcel import Reader
from nblaunch.shipping.placeholders import Unreturned
from nblaunch.shipping.randomness import restore_random_state
from nblaunch.shipping.reply import Summary


@dataclass
class Receipt:
    value: Any = None
    error: BaseException | None = None
    gathered: dict[str, Any] = field(default_factory=dict)
    changed: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def receive(reply: Parcel, shipment: Shipment) -> Receipt:
    """The caller holds interrupts off: this changes the notebook step by step."""
    reader = Reader(reply, shipment.namespace, shipment.objects)
    summary: Summary = reader.load(("summary",))
    receipt, parts = Receipt(notes=summary.notes), dict[Any, Any]()
    sys.path += [entry for entry in summary.import_path if entry not in sys.path]
    homes = gpu_homes(shipment.objects.values()) if summary.random_state else []

    for key in list(reader.pickles):
        kind, *details = key
        if kind == "changes":
            _apply_changes(reader, key, shipment, receipt)
            continue
        value = _load(reader, key, receipt)
        if kind == "name":
            shipment.namespace[details[0]] = value
        elif kind == "error":
            receipt.error = value if isinstance(value, BaseException) else None
        elif kind == "value":
            receipt.value = value
        else:
            {"part": parts, "gather": receipt.gathered, "changed": receipt.changed}[kind][details[0]] = value

    if summary.value_type:
        receipt.value = parts if summary.value_type is dict else summary.value_type(parts.values())
    for name in summary.deleted:
        shipment.namespace.pop(name, None)
    if summary.random_state:
        restore_random_state(summary.random_state)
        send_home(homes, chain(shipment.objects.values(), reader.objects.values()))
    return receipt


def _load(reader: Reader, key: tuple[Any, ...], receipt: Receipt) -> Any:
    try:
        return reader.load(key)
    except Exception as error:
        name = {"part": f"result[{key[-1]!r}]", "value": "result"}.get(key[0], key[-1])
        if key[0] != "error":
            receipt.notes.append(f"`{name}` couldn't be rebuilt in the notebook ({type(error).__name__}: {error}).")
        return Unreturned("a value that failed to load")


def _apply_changes(reader: Reader, key: tuple[Any, ...], shipment: Shipment, receipt: Receipt) -> None:
    def note(targets: list[object], error: Exception) -> None:
        paths = find_paths(targets, shipment.roots, shipment.namespace).values()
        names = ", ".join(f"`{path.text}`" for path in list(paths)[:5]) or "an object"
        receipt.notes.append(f"A change to {names} couldn't be made in the notebook ({type(error).__name__}: {error}).")

    try:
        batch = reader.load(key)
    except Exception as error:
        note([shipment.objects[number] for number in key[1]], error)
        return
    for change in batch:
        try:
            change.apply()
        except Exception as error:
            note([change.target], error)
