"""The notebook's side of kept ranks: what they have, what they changed, and what the notebook changed since."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from types import CodeType, ModuleType
from typing import Any

import torch

from nblaunch import phrases
from nblaunch.errors import ShippingError
from nblaunch.events import Unsent
from nblaunch.shipping.arrays import MOST_UNREAD_BYTES, alias, extent_of, is_contiguous, is_in_memory, view_like
from nblaunch.shipping.baseline import Baseline
from nblaunch.shipping.changes import Change, Kind, Mark, builtin_base
from nblaunch.shipping.diff.snapshot import Snapshot
from nblaunch.shipping.graph import reachable
from nblaunch.shipping.kinds import DEFINITIONS, is_frame, is_stateful
from nblaunch.shipping.memory import Extent
from nblaunch.shipping.merge import significant
from nblaunch.shipping.placeholders import Refusal
from nblaunch.shipping.randomness import read_random_state, restore_random_state
from nblaunch.shipping.reply import LABELS_START, Answer
from nblaunch.shipping.send import ship, ship_request
from nblaunch.shipping.shipment import IN_ANOTHER_FORM, Earlier, Needs, ProcessState, Shipment
from nblaunch.shipping.work import Cell, Fetch
from nblaunch.shipping.write_back import WriteBack

# Each shipment and its replies number their objects within a range of this size.
_NUMBERS_PER_TASK = 2**36
# Looking for what the notebook has let go of walks all that it holds, so it waits until this much more has travelled.
SWEEP_AFTER_BYTES = 16 * 2**20
_SWEEP_AFTER_OBJECTS = 2000
_UNBOUND, _ASSIGNED = object(), object()


class Sync(Baseline):
    """Nothing here counts as sent until the ranks have answered."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._objects: dict[int, Any] = {}
        self._snapshot, self._process, self._first_number = Snapshot(namespace), ProcessState(), 0
        # The notebook's value of each name that the ranks have or read, when the two last met.
        self._variables: dict[str, Any] = {}
        self._stale: dict[int, int] = {}  # by id, the numbers of the objects that the ranks have changed since
        self.stale_names: dict[str, bool] = {}  # and the names that they have bound (True) or deleted
        self._sharded: list[Any] = []
        self._lead_only: set[int] = set()  # by id, what came from rank 0 and has no counterpart on some other rank
        self._apart: dict[int, dict[int, Any]] = {}  # by id and rank, contents that aren't the notebook's
        self._released: set[int] = set()
        self._unswept_bytes, self._sweep_at_count = 0, _SWEEP_AFTER_OBJECTS
        self._sending: tuple[Earlier, list[str]] | None = None

    @property
    def objects(self) -> dict[int, Any]:
        return self._objects

    def variables(self) -> dict[str, Any]:
        return {name: self.namespace[name] for name in self._variables if name in self.namespace}

    def as_sent(self, array: Any) -> Any:
        return self._snapshot.as_sent(array)

    def original(self, target: Any, worker: int | None) -> Any:
        sent = self.as_sent(target)
        if worker is None or not self._apart:
            return sent
        # The largest array on this memory has been there the longest, and a view may have come later.
        extent = extent_of(sent) if is_in_memory(sent) else None
        for held, holder in self._snapshot.overlapping(extent) if extent else ():
            if (
                extent
                and worker in self._apart.get(id(holder), ())
                and extent.lies_within(held)
                and is_contiguous(held.owner)
            ):
                return view_like(sent, self._apart[id(holder)][worker], extent.start - held.start)
        return self._apart.get(id(target), {}).get(worker, sent)

    def own_changes(self, theirs: list[Change]) -> list[Change]:
        targets = [change.target for change in theirs]
        wanted = {*map(id, targets), *self._snapshot.sharing_memory(targets)}
        rebound = [(name, self.namespace.get(name, Mark.REMOVED)) for name in self._rebound()]
        return [*self._snapshot.changes(wanted.__contains__), Change(Kind.ENTRIES, self.namespace, rebound)]

    def _rebound(self) -> list[str]:
        is_same, namespace = self._snapshot.is_same, self.namespace
        return [name for name, value in self._variables.items() if not is_same(value, namespace.get(name, _UNBOUND))]

    @property
    def is_current(self) -> bool:
        return not (self._stale or self.stale_names)

    def needed_by(
        self, codes: Iterable[CodeType], names: Iterable[str] = (), values: Iterable[Any] = ()
    ) -> Fetch | None:
        """What must come from the ranks before this code runs, or these values are used, in the notebook."""
        if self.is_current:
            return None
        reach = self._snapshot.reach(self.namespace).add(values).add_names(names)
        for code in codes:
            reach.add_code(code)
        if reach.is_open_ended:
            return Fetch(None)
        held = {**reach.objects, **self._snapshot.sharing_memory(reach.objects.values())}
        return self._fetch(reach.names, self._stale.keys() & held.keys())

    def _fetch(self, names: Iterable[str], keys: Iterable[int]) -> Fetch | None:
        numbers = frozenset(self._stale[key] for key in keys)
        stale = frozenset(names).intersection(self.stale_names)
        return Fetch(stale, numbers) if stale or numbers else None

    def expect_assignment(self, names: Iterable[str]) -> None:
        """`step = 0` may bind the very object that was there, and must still reach a rank that has another."""
        self._variables.update({name: _ASSIGNED for name in names if name in self._variables})

    def request(self, fetch: Fetch) -> Shipment:
        self._first_number, self._sending = self._first_number + _NUMBERS_PER_TASK, None
        return ship_request(fetch, self.namespace, self._first_number)

    def ship(self, cell: Cell, needs: Needs, rank_count: int) -> Shipment | Fetch:
        """Or what must be fetched first, because the notebook has changed it too."""
        snapshot = self._snapshot
        if self._unswept_bytes > SWEEP_AFTER_BYTES or len(self._objects) > self._sweep_at_count:
            self._sweep()
        changes = snapshot.changes()
        if contested := self._fetch((), self._stale.keys() & {id(change.target) for change in changes}):
            return contested
        stood_in_for = self._stood_in_for(changes)
        snapshot.renew(each.target for each in changes if id(each.target) in stood_in_for)  # only gradients are left
        changes = [each for each in changes if id(each.target) not in stood_in_for]
        if whole := [change.target for change in changes if id(change.target) in self._lead_only]:
            self._send_whole(whole)
            return self.ship(cell, needs, rank_count)

        rebound = self._rebound()
        resent = sorted(set(rebound).difference(cell.context_names))
        needs.optional.update(set(resent) - needs.names.keys())
        needs.names = {**dict.fromkeys(resent, frozenset()), **needs.names}
        numbers = snapshot.numbers
        self._first_number += _NUMBERS_PER_TASK
        earlier = Earlier(
            self._first_number,
            {key: each for key, each in numbers.items() if key not in self._lead_only} if self._lead_only else numbers,
            self._variables.keys() - rebound,
            self._process,
            self._holder_of,
            list(map(_for_every_rank, changes)),
            [name for name in resent if name not in self.namespace],
            set(self._released),
            snapshot.vacated(changes),
            stood_in_for,
        )
        self._sending = earlier, resent
        return ship(cell, self.namespace, needs, rank_count, earlier)

    def _holder_of(self, extent: Extent) -> tuple[Any, int] | None:
        holder = self._snapshot.holder_of(extent, self._lead_only)
        if not holder and any(self._snapshot.overlapping(extent, self._lead_only)):
            raise Refusal(
                "The kept ranks have a view of a part of it, but not the rest. A view takes along at most "
                f"{phrases.size(MOST_UNREAD_BYTES)} of the rest. Send a copy, or run `%distributed stop` first."
            )
        return holder

    def _stood_in_for(self, changes: list[Change]) -> set[int]:
        """By id, the tensors that the ranks hold in another form. A change to one, or a new use, would miss that."""
        owners = [each.state.values() if isinstance(each, torch.optim.Optimizer) else [each] for each in self._sharded]
        parts = reachable(*(part for each in owners for part in each))
        keys = {key for key, each in parts.items() if issubclass(type(each), torch.Tensor)}
        optimizers = (each for each in self._sharded if isinstance(each, torch.optim.Optimizer))
        stateful = {id(part) for each in optimizers for part in (each, each.state)}
        if any(id(each.target) in keys or id(each.target) in stateful for each in changes if significant(each)):
            names = [name for name, each in self.variables().items() if any(each is one for one in self._sharded)]
            raise ShippingError(f"The notebook changed {phrases.quoted(names) or 'a model'}. {IN_ANOTHER_FORM}")
        return keys

    def _send_whole(self, values: list[Any]) -> None:
        """They go as new objects, and so does whatever holds them get the new one."""
        values = [each for each in values if id(each) in self._snapshot.numbers and is_stateful(each)]
        for each in (*values, *self._snapshot.sharing_memory(values).values()):
            self._snapshot.replace(each)
            self._lead_only.discard(id(each))
            self._apart.pop(id(each), None)

    def record_delivery(self, shipment: Shipment) -> None:
        """The ranks have taken it. Their answers may refer to its objects, so this comes before they are opened."""
        if self._sending is None:
            return
        (earlier, resent), snapshot, self._sending = self._sending, self._snapshot, None
        self._process, self._released = shipment.process, self._released - earlier.released
        self._unswept_bytes += shipment.parcel.size
        moved = [each.target for each in earlier.changes if each.kind is Kind.LAYOUT and torch.is_tensor(each.target)]
        for each in (*moved, *snapshot.written_by(earlier.changes)):
            self._apart.pop(id(each), None)
        # What only rank 0 had has just gone to every rank, under a new number.
        everywhere = self._lead_only.intersection(map(id, shipment.objects.values()))
        snapshot.forget(everywhere)
        self._lead_only -= everywhere
        self._watch(shipment.objects)
        snapshot.renew(change.target for change in earlier.changes)
        self._agree_on([*resent, *shipment.variables, *(shipment.names_read - self.namespace.keys())])

    def record_unsent(self, by_rank: dict[int, Unsent], lead: int) -> None:
        """What the ranks have that is newer, whether or not their replies can be taken."""
        numbers = set[int]().union(*(each.numbers for each in by_rank.values())) & self._objects.keys()
        self._stale = {id(self._objects[number]): number for number in numbers}
        self.stale_names = dict(by_rank[lead].names) if lead in by_rank else {}
        self._agree_on(set(self.stale_names) - self._variables.keys())
        sharded = set[int]().union(*(each.sharded for each in by_rank.values()))
        self._sharded = [self._objects[number] for number in sharded & self._objects.keys()]

    def _watch(self, objects: dict[int, Any]) -> None:
        self._snapshot.watch(objects)
        self._objects.update({number: each for number, each in objects.items() if id(each) in self._snapshot.numbers})

    def _agree_on(self, names: Iterable[str]) -> None:
        self._variables.update({name: self.namespace.get(name, _UNBOUND) for name in names})

    def settle(self, cell: Cell | None, answers: dict[int, Answer], ranks: list[int]) -> WriteBack:
        """Apply the answers to a cell, or to a request."""
        write_back, lead, snapshot = WriteBack(self), answers.get(ranks[0]), self._snapshot
        before = self._contents_that_may_part(answers, ranks)
        write_back.of_cell(cell, answers, ranks)
        settled = set[int]().union(*(answer.summary.settled_numbers for answer in answers.values()))
        self._stale = {key: number for key, number in self._stale.items() if number not in settled}
        if lead is None:
            return write_back
        for name in lead.summary.settled_names:
            self.stale_names.pop(name, None)
        self._note_contents_apart(before, write_back, ranks)
        self._adopt(lead, [answers[rank].summary.adopted if rank in answers else {} for rank in ranks])
        targets = [change.target for changes in write_back.by_rank.values() for change in changes]
        pending = {id(change.target) for change in write_back.own}
        snapshot.renew(
            each for each in (*targets, *snapshot.sharing_memory(targets).values()) if id(each) not in pending
        )
        names = [*lead.bound, *lead.summary.deleted, *(cell.gather if cell else ())]
        self._agree_on(names)
        self._variables.update({name: _ASSIGNED for name in names if name in write_back.disputed})
        self._send_whole(list(reachable(*write_back.disputed.values()).values()))
        if cell and lead.summary.random_state:
            restore_random_state(lead.summary.random_state)
            self._process = replace(self._process, random_state=read_random_state().digest())
        return write_back

    def _adopt(self, lead: Answer, by_rank: list[dict[int, int | None]]) -> None:
        new, known = lead.new_objects, self._snapshot.numbers
        # In the order of their loading, so that a model's own number comes before that of its wrapper.
        order = sorted((number, label) for label, number in lead.summary.adopted.items() if number is not None)
        adopted = {label: new[number] for number, label in order if number in new}
        fresh = {id(each) for each in adopted.values()} - known.keys()
        self._watch(adopted)
        self._lead_only |= {key for key in fresh & known.keys() if not all(known[key] in each for each in by_rank)}
        self._released |= {label for each in by_rank for label in each} - self._objects.keys()
        self._unswept_bytes += lead.size

    def _contents_that_may_part(self, answers: dict[int, Answer], ranks: list[int]) -> dict[int, Any]:
        """Ranks don't get each other's rows, so what each reports next is a change to its own contents."""
        changes = (change for answer in answers.values() for change in answer.changes) if len(ranks) > 1 else ()
        targets = {id(each.target): each.target for each in changes if each.kind in (Kind.ELEMENTS, Kind.FRAME)}
        return {
            key: _contents(self.as_sent(each))
            for key, each in targets.items()
            if not isinstance(each, torch.nn.Parameter) and self._snapshot.numbers.get(key, 0) < LABELS_START
        }

    def _note_contents_apart(self, before: dict[int, Any], write_back: WriteBack, ranks: list[int]) -> None:
        reported: dict[int, dict[int, Any]] = {key: {} for key in before}
        for rank, changes in write_back.by_rank.items():
            for change in changes:
                if change.kind in (Kind.ELEMENTS, Kind.FRAME) and id(change.target) in before:
                    reported[id(change.target)][rank] = change.updates[0][1]
        for key, contents in reported.items():
            first = contents.get(ranks[0])
            are_equal = len(contents) == len(ranks) and all(write_back.equal(first, each) for each in contents.values())
            if are_equal and self._apart.pop(key, None) is None:
                continue
            earlier = self._apart.get(key, {})
            self._apart[key] = {
                rank: _contents(contents[rank]) if rank in contents else earlier.get(rank, before[key])
                for rank in ranks
            }

    def _sweep(self) -> None:
        """Let go, here and in the ranks, of the objects that the notebook no longer has."""
        held = (
            self._snapshot.reach(self.namespace).add([*self.namespace.values(), *self._process.extras.values()]).objects
        )
        held.update(self._snapshot.sharing_memory(held.values()))
        gone = {
            number: id(each)
            for number, each in self._objects.items()
            if id(each) not in held and not issubclass(type(each), DEFINITIONS)
        }
        keys = set(gone.values())
        self._snapshot.forget(keys)
        self._lead_only -= keys
        self._released |= gone.keys()
        self._unswept_bytes, self._sweep_at_count = 0, 2 * (len(self._objects) - len(gone)) + _SWEEP_AFTER_OBJECTS
        for number, key in gone.items():
            del self._objects[number]
            self._stale.pop(key, None)
            self._apart.pop(key, None)

    def stale_variables(self) -> list[str]:
        """The notebook's variables of which the ranks have a newer version."""
        variables = self.variables().items() if self._stale else ()
        changed = [name for name, value in variables if not self._stale.keys().isdisjoint(reachable(value))]
        names = dict.fromkeys([*changed, *(name for name in self.stale_names if name in self.namespace)])
        return [name for name in names if not isinstance(self.namespace.get(name), ModuleType)]

    def only_in_ranks(self) -> list[str]:
        return [name for name, is_bound in self.stale_names.items() if is_bound and name not in self.namespace]

    def names_in_ranks(self) -> set[str]:
        return set(self._variables)


def _contents(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return alias(value).cpu().clone()
    return value.copy() if is_frame(value) else alias(value).copy("K")


def _for_every_rank(change: Change) -> Change:
    """The ranks' lists may differ from each other, so one that the notebook changed goes whole."""
    if change.kind is not Kind.ITEMS:
        return change
    return change._replace(updates=[(Mark.ALL, list(builtin_base(type(change.target)).__iter__(change.target)))])
