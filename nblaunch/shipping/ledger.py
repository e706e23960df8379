"""The notebook's record of what kept ranks have, so that only what changed is sent again."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from nblaunch import phrases
from nblaunch.errors import ShippingError
from nblaunch.modules import notebook_sources
from nblaunch.shipping.changes import Change
from nblaunch.shipping.graph import find_paths, reachable
from nblaunch.shipping.history import parse_quietly
from nblaunch.shipping.kinds import is_stateful
from nblaunch.shipping.names import CellReads
from nblaunch.shipping.outbound import ship
from nblaunch.shipping.randomness import read_random_state
from nblaunch.shipping.receipt import Receipt
from nblaunch.shipping.shipment import Earlier, Needs, Shipment
from nblaunch.shipping.watching.baseline import Baseline
from nblaunch.shipping.work import Cell

# Each shipment and its replies number their objects within a range of this size.
_NUMBERS_PER_CELL = 2**40
_UNBOUND = object()


class Ledger:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.objects: dict[int, Any] = {}
        self._namespace = namespace
        self._baseline = Baseline(namespace)
        self._earlier = Earlier()
        # The notebook's value of each name that the ranks have or read, when the two last met.
        self._seen: dict[str, Any] = {}
        self._cells_seen = len(notebook_sources())
        self._only_on_rank_zero: set[int] = set()  # by id, what came by --out: the other ranks have no number for it
        self._changed_in_ranks: set[int] = set()  # by id
        self._bound_in_ranks: list[str] = []
        self._stale: list[str] = []

    def redefined(self) -> set[str]:
        """`step = 0` may bind the very object that was there, so the cells since the last are read too."""
        cells = notebook_sources()[self._cells_seen :]
        assigned = {name for cell in cells for name in CellReads(parse_quietly(cell)).surely_bound}
        return {
            name
            for name, value in self._seen.items()
            # With a mutable value, such a statement is a change in place: `weights += 1`.
            if (name in assigned and (name in self._bound_in_ranks or not is_stateful(value)))
            or not self._baseline.is_same(value, self._namespace.get(name, _UNBOUND))
        }

    def ship(self, cell: Cell, needs: Needs, rank_count: int) -> Shipment:
        changes, redefined = self._baseline.changes(), self.redefined()
        changes = self._without_conflicts(changes, redefined)
        redefined |= self._names_to_send_whole([each for each in changes if id(each.target) in self._only_on_rank_zero])
        shared = [each for each in changes if id(each.target) not in self._only_on_rank_zero]
        resent = sorted(redefined.difference(cell.context_names))
        needs.names = {**dict.fromkeys(resent, frozenset()), **needs.names}
        earlier = self._earlier
        earlier.names, earlier.changes = self._seen.keys() - redefined, shared
        earlier.dropped = [name for name in resent if name not in self._namespace]
        shipment = self._ship(cell, needs, rank_count)
        self._baseline.renew(change.target for change in changes)
        self._baseline.watch(shipment.objects)
        earlier.extras.update(shipment.extras)
        self._note(*resent, *shipment.variables, *(shipment.names_read - self._namespace.keys()))
        return shipment

    def ship_nothing(self, cell: Cell, rank_count: int) -> Shipment:
        self._earlier.changes, self._earlier.dropped = [], []
        drew, random_state = self.notebook_drew_numbers(), self._earlier.random_state
        self._earlier.random_state = read_random_state().digest()
        shipment = self._ship(cell, Needs(), rank_count)
        self._earlier.random_state = random_state if drew else self._earlier.random_state
        return shipment

    def _ship(self, cell: Cell, needs: Needs, rank_count: int) -> Shipment:
        earlier, numbers = self._earlier, self._baseline.numbers
        earlier.first_number += _NUMBERS_PER_CELL
        earlier.numbers = (
            {key: each for key, each in numbers.items() if key not in self._only_on_rank_zero}
            if self._only_on_rank_zero
            else numbers
        )
        shipment = ship(cell, self._namespace, needs, rank_count, earlier)
        self.objects.update(shipment.objects)
        for key in self._only_on_rank_zero.intersection(map(id, shipment.objects.values())):
            self._only_on_rank_zero.remove(key)  # it has just gone to every rank, under a new number
            numbers.pop(key, None)
        return shipment

    def _note(self, *names: str) -> None:
        self._seen.update({name: self._namespace.get(name, _UNBOUND) for name in names})
        self._cells_seen = len(notebook_sources())

    def _variables(self, leaving_out: set[str]) -> dict[str, Any]:
        return {name: value for name, value in self._seen.items() if value is not _UNBOUND and name not in leaving_out}

    def conflicts(self) -> list[str]:
        return self._conflicts(self._baseline.changes(), self.redefined())

    def _conflicts(self, changes: list[Change], redefined: set[str]) -> list[str]:
        contested = [each.target for each in changes if id(each.target) in self._changed_in_ranks]
        paths = find_paths(contested, self._variables(redefined), {}) if contested else {}
        return list(dict.fromkeys(path.variable for path in paths.values()))

    def _without_conflicts(self, changes: list[Change], redefined: set[str]) -> list[Change]:
        if names := self._conflicts(changes, redefined):
            raise ShippingError(
                f"{phrases.quoted(names)} changed both in the notebook and in the kept ranks. To use the notebook's, "
                f"bind the name anew, as in `{names[0]} = copy.deepcopy({names[0]})`. To keep the ranks', run "
                "`%distributed stop`."
            )
        return [each for each in changes if id(each.target) not in self._changed_in_ranks]

    def _names_to_send_whole(self, changes: list[Change]) -> set[str]:
        targets = {id(change.target) for change in changes}
        variables = self._variables(set()).items() if targets else ()
        names = {name for name, value in variables if not targets.isdisjoint(reachable(value))}
        contested = (name for name in names if not self._changed_in_ranks.isdisjoint(reachable(self._seen[name])))
        if stuck := [*contested, *(name for name in names if id(self._seen[name]) not in self._only_on_rank_zero)]:
            raise ShippingError(
                f"The notebook changed a part of `{stuck[0]}` that the kept ranks made, and that can't be merged into "
                f"theirs. Bind the name anew, as in `{stuck[0]} = copy.deepcopy({stuck[0]})`, or run "
                "`%distributed stop`."
            )
        return names

    def record_receipt(self, receipt: Receipt, shipment: Shipment) -> None:
        summary = receipt.summary
        self._only_on_rank_zero |= {id(each) for each in receipt.adopted.values()} - self._baseline.numbers.keys()
        self.objects.update(receipt.adopted)
        self._baseline.watch(receipt.adopted)
        self._baseline.renew(receipt.updated)
        gathered = shipment.work.gather if isinstance(shipment.work, Cell) else ()
        self._note(*summary.bound_names, *receipt.bound, *summary.deleted, *gathered)
        changed = {id(self.objects[number]) for number in summary.changed_numbers if number in self.objects}
        if changed != self._changed_in_ranks or shipment.variables:
            variables = self._variables(set()).items() if changed else ()
            self._stale = [name for name, value in variables if not changed.isdisjoint(reachable(value))]
        self._changed_in_ranks, self._bound_in_ranks = changed, summary.bound_names

    def stale_names(self) -> list[str]:
        names = dict.fromkeys([*self._stale, *(name for name in self._bound_in_ranks if name in self._namespace)])
        return [name for name in names if not isinstance(self._namespace.get(name), ModuleType)]

    def held_by_ranks(self) -> list[str]:
        return [name for name in self._bound_in_ranks if name not in self._namespace]

    def names_in_ranks(self) -> set[str]:
        return set(self._seen)

    def notebook_drew_numbers(self) -> bool:
        return read_random_state().digest() != self._earlier.random_state
