"""Open a rank's reply in the notebook, and apply it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from nblaunch.events import Parcel
from nblaunch.shipping.devices import gpu_homes, send_home
from nblaunch.shipping.graph import find_paths
from nblaunch.shipping.parcel import Reader
from nblaunch.shipping.placeholders import Unreturned
from nblaunch.shipping.reply import Summary
from nblaunch.shipping.shipment import Shipment


@dataclass
class Receipt:
    value: Any = None
    error: BaseException | None = None
    gathered: dict[str, Any] = field(default_factory=dict)
    changed: dict[str, Any] = field(default_factory=dict)
    bound: dict[str, Any] = field(default_factory=dict)
    summary: Summary = field(default_factory=Summary)
    updated: list[Any] = field(default_factory=list)
    adopted: dict[int, Any] = field(default_factory=dict)


def receive(reply: Parcel, shipment: Shipment, earlier: dict[int, Any] | None = None) -> Receipt:
    """The caller holds interrupts off: this changes the notebook step by step."""
    objects = earlier or shipment.objects
    with reply.file:
        reader = Reader(reply, shipment.namespace, objects)
    summary: Summary = reader.load(("summary",))
    receipt, parts = Receipt(summary=summary), dict[Any, Any]()
    sys.path += [entry for entry in summary.import_path if entry not in sys.path]
    homes = gpu_homes(objects.values()) if summary.random_state else []

    for key in list(reader.pickles):
        kind, *details = key
        if kind == "changes":
            _apply_changes(reader, key, shipment, receipt, objects)
            continue
        value = _load(reader, key, receipt)
        if kind == "name":
            shipment.namespace[details[0]] = receipt.bound[details[0]] = value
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
        send_home(homes, chain(objects.values(), reader.objects.values()))
    receipt.adopted = {number: reader.objects[number] for number in summary.adopted & reader.objects.keys()}
    return receipt


def _load(reader: Reader, key: tuple[Any, ...], receipt: Receipt) -> Any:
    try:
        return reader.load(key)
    except Exception as error:
        name = {"part": f"result[{key[-1]!r}]", "value": "result"}.get(key[0], key[-1])
        if key[0] != "error":
            receipt.summary.notes.append(
                f"`{name}` couldn't be rebuilt in the notebook ({type(error).__name__}: {error})."
            )
        return Unreturned("a value that failed to load")


def _apply_changes(
    reader: Reader, key: tuple[Any, ...], shipment: Shipment, receipt: Receipt, objects: dict[int, Any]
) -> None:
    def note(targets: list[object], error: Exception) -> None:
        paths = find_paths(targets, shipment.roots, shipment.namespace).values()
        names = ", ".join(f"`{path.text}`" for path in list(paths)[:5]) or "an object"
        receipt.summary.notes.append(
            f"A change to {names} couldn't be made in the notebook ({type(error).__name__}: {error})."
        )

    try:
        batch = reader.load(key)
    except Exception as error:
        note([objects[number] for number in key[1]], error)
        return
    for change in batch:
        try:
            change.apply()
            receipt.updated.append(change.target)
        except Exception as error:
            note([change.target], error)
