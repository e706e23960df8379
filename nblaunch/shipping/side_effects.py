"""Copies of the variables that a function or a fold changed, and that would otherwise be lost unnoticed."""

from __future__ import annotations

from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from nblaunch.shipping import changes
from nblaunch.shipping.arrays import is_dense
from nblaunch.shipping.changes import Change
from nblaunch.shipping.graph import find_paths, reachable
from nblaunch.shipping.reply import Reply
from nblaunch.shipping.watching.baseline import Baseline

_DATA_CHANGES = (changes.write_memory, changes.set_data, changes.become)


def add_side_effects(reply: Reply, baseline: Baseline, variables: dict[str, Any], returned_value: object) -> None:
    found = [change for change in baseline.changes() if change.action is not changes.set_gradient]
    rebound = [name for name in baseline.rebound_names(reply.namespace) if name in variables]
    if not found and not rebound:
        return
    returned = reachable(returned_value)
    memory = {_address(each) for each in returned.values()} - {None}
    found = [each for each in found if id(each.target) not in returned and _address(each.target) not in memory]
    data = {
        name: value
        for name, value in variables.items()
        if not (name.startswith("__") or isinstance(value, (ModuleType, FunctionType)) or id(value) in returned)
    }
    paths = find_paths((each.target for each in found if _is_public(each)), data, {})
    names = {*rebound, *(path.variable for path in paths.values() if "._" not in path.text and "..." not in path.text)}
    filled = {id(each.target) for each in found if each.action in _DATA_CHANGES}
    copier = reply.copier()
    for name, value in data.items():
        if name in names or (filled and not filled.isdisjoint(reachable(value))):
            copy = SimpleNamespace(**class_data(value)) if isinstance(value, type) else value
            reply.add(copier, ("changed", name), copy, count_losses=False)


def class_data(cls: type) -> dict[str, Any]:
    """The settings of a `class CFG:`."""
    return {name: each for name, each in vars(cls).items() if name[0] != "_" and not hasattr(type(each), "__get__")}


def _address(value: Any) -> int | None:
    return value.data_ptr() if torch.is_tensor(value) and is_dense(value) and value.device.type != "xla" else None


def _is_public(change: Change) -> bool:
    """Not a cache being filled, a generator being drawn from or a module being put in training mode."""
    if change.action is changes.update_attributes:
        return any(not name.startswith("_") and name != "training" for name, _ in change.arguments[0])
    if change.action is changes.set_state:
        return hasattr(change.target, "fit") or type(change.target).__module__ == "__main__"
    return change.action is not changes.set_class
