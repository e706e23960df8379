"""Cells that ran with `--setup`, and that each later rank runs again before its task."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from nblaunch.shipping.names import code_names
from nblaunch.shipping.work import Cell


@dataclass(eq=False)
class SetupCell:
    source: str
    cell: Cell
    read: dict[str, Any]  # the variables that it used as it ran, with their values then
    made: dict[str, Any]


recorded: dict[str, SetupCell] = {}  # by the notebook cell, so that a rerun replaces it


def run_and_record(key: str, source: str, cell: Cell, reads: Collection[str], namespace: dict[str, Any]) -> Any:
    before = dict(namespace)
    value = cell.run(namespace, 0, 0)
    binds = {name for code in cell.codes() for name in code_names(code).binds}
    made = {name: each for name, each in namespace.items() if name in binds or before.get(name, before) is not each}
    for earlier in [earlier for earlier, each in recorded.items() if each.source == source]:
        del recorded[earlier]
    recorded[key] = SetupCell(source, cell, {name: before[name] for name in reads if name in before}, made)
    return value


def run_again(namespace: dict[str, Any], cell: Cell, read: dict[str, Any], carried: dict[str, Any]) -> None:
    """In a rank. Variables that have come already are newer than what the cell read or makes."""
    namespace.update(carried)
    newer = dict(namespace)
    namespace.update(read)
    cell.run(namespace, 0, 0)
    namespace.update(newer)
