"""Open a rank's reply in the notebook, and apply it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from nblaunch.events import Parcel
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
    homes = _gpu_homes(shipment) if summary.random_state else []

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
        _reunite_devices(homes, [*shipment.objects.values(), *reader.objects.values()])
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


def _gpu_homes(shipment: Shipment) -> list[tuple[torch.nn.Module, torch.device]]:
    """The notebook's modules that are wholly on one GPU."""
    if not torch.cuda.is_initialized():
        return []
    modules = [value for value in shipment.objects.values() if isinstance(value, torch.nn.Module)]
    devices = [{tensor.device for tensor in (*module.parameters(), *module.buffers())} for module in modules]
    homes = [(module, next(iter(found))) for module, found in zip(modules, devices, strict=True) if len(found) == 1]
    return [(module, device) for module, device in homes if device.type == "cuda"]


def _reunite_devices(homes: list[tuple[torch.nn.Module, torch.device]], objects: list[Any]) -> None:
    """New tensors arrive on the CPU, but a new layer belongs with its model, and a moment with its parameter."""
    if not torch.cuda.is_initialized():
        return
    for module, device in homes:
        module.to(device)
    for optimizer in (value for value in objects if isinstance(value, torch.optim.Optimizer)):
        for group in optimizer.param_groups:
            step_follows = group.get("capturable") or group.get("fused")
            for parameter in group["params"]:
                for name, value in optimizer.state.get(parameter, {}).items():
                    if isinstance(value, torch.Tensor) and (name != "step" or step_follows):
                        value.data = value.data.to(parameter.device)
