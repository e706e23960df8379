"""A rank's side: what it has been sent, over one task or many, and what it sends back of it."""

from __future__ import annotations

import linecache
import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from importlib import import_module
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import torch
import xxhash
from torch.utils.hooks import RemovableHandle

from nblaunch.events import Parcel, Unsent
from nblaunch.shipping.arrays import extent_of, is_in_memory, larger_allocation
from nblaunch.shipping.changes import OF_CONTENTS, Change, Kind, Mark, apply_changes
from nblaunch.shipping.definitions import is_scope
from nblaunch.shipping.diff.snapshot import Snapshot
from nblaunch.shipping.graph import ATOMS, members, reachable
from nblaunch.shipping.kinds import DEFINITIONS, is_stateful
from nblaunch.shipping.memory import Extent
from nblaunch.shipping.names import code_names
from nblaunch.shipping.parcel import Reader
from nblaunch.shipping.pickler import Comparer, ReturningPickler
from nblaunch.shipping.randomness import RandomState, read_random_state
from nblaunch.shipping.reloads import reload_like_the_notebook
from nblaunch.shipping.reply import LABELS_START, Reply
from nblaunch.shipping.settings import apply_settings
from nblaunch.shipping.shipment import Preamble
from nblaunch.shipping.work import Call, Cell, Fetch, Work

# Smaller changes are quicker to send than to ask about.
WORTH_OFFERING_BYTES = 2**20


class Peers(NamedTuple):
    """What a reply needs to know of the other ranks."""

    # Says which of these digests another rank sends the data of. None in a world of one.
    offer: Callable[[set[bytes]], set[bytes]] | None = None
    has_split: bool = False
    left_out: Collection[int] = ()  # by id, objects whose changes must not go back from this rank


class _Delivery(NamedTuple):
    """What a kept rank's reply held."""

    names: list[str]
    changed: list[Any]
    new: dict[int, Any]
    up_to_date: set[int]  # by id


class Workspace:
    """The notebook gets the variables of the rank that leads, and the changes in place of all."""

    work: Work

    def __init__(self, namespace: dict[str, Any], device: torch.device, leads: bool) -> None:
        self.namespace, self._device, self._leads = namespace, device, leads
        self.objects: dict[int, Any] = {}  # by the number that the notebook knows them by
        self._adopted: dict[int, Any] = {}  # the same, where the notebook's is a copy of the lead's and not of ours
        self._snapshot, self._variables = Snapshot(namespace), dict[str, Any]()
        self._import_path = list(sys.path)
        self._stale: set[int] = set()  # by id, what kept ranks changed and the notebook hasn't got
        self._temporaries: set[str] = set()
        self._delivery: _Delivery | None = None

    def receive(self, parcel: Parcel, stays: bool) -> RandomState | None:
        """Fill the namespace, and make this process like the notebook's."""
        known = {**self._adopted, **self.objects} if self._adopted else self.objects
        reader = Reader(parcel, self.namespace, known, device=self._device, shared=True)
        reader.memory.as_sent = self._snapshot.as_sent
        if "request" in reader.pickles:
            self.work = reader.load("request")
            self._free_number = max(reader.objects) + 1
            return None
        preamble: Preamble = reader.load("preamble")
        changes = reader.load("writes") if "writes" in reader.pickles else []
        reader.objects.clear()
        self._prepare_process(preamble)
        names_before = set(self.namespace)
        _, self.work, _, other_changes, extras, _, definitions = reader.load("work")
        self.namespace.update(definitions)
        for name in preamble.deleted:
            self.namespace.setdefault(name, None)
        for name in preamble.dropped:
            self.namespace.pop(name, None)
        apply_settings(preamble.settings)
        for _, error in apply_changes(changes := [*changes, *other_changes]):
            raise error
        for each in extras:
            each.apply()

        self._free_number = max(reader.objects) + 1
        self._release(preamble.released)
        self._snapshot.watch(reader.objects, reader.memory)
        updated = [*(change.target for change in changes), *self._snapshot.written_by(changes)]
        updated += _parts_of(preamble.reloaded, self.objects)
        self._agree_on([*preamble.delivered, *preamble.dropped, *(self.namespace.keys() - names_before)], updated)
        numbers, arrived = self._snapshot.numbers, reader.objects
        self.objects.update({key: each for key, each in arrived.items() if id(each) in numbers} if stays else arrived)
        self._import_path = list(sys.path)
        self._temporaries |= self.work.temporaries if isinstance(self.work, Cell) else set()
        return preamble.random_state

    def _prepare_process(self, preamble: Preamble) -> None:
        for filename, lines in preamble.sources.items():
            linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
        if preamble.script:
            self.namespace["__file__"] = preamble.script
        reload_like_the_notebook(preamble.reloaded)
        for name in preamble.imports:
            import_module(name)
        apply_settings(preamble.settings, only_early=True)

    def _release(self, numbers: set[int]) -> None:
        released = [self.objects.pop(number) for number in numbers & self.objects.keys()]
        if own := {id(self._adopted.pop(number)) for number in numbers & self._adopted.keys()}:
            self._snapshot.forget_counterparts(own, self._stale)
        known = self._snapshot.numbers
        keys = {id(each) for each in released if known.get(id(each)) not in self.objects}
        self._snapshot.forget(keys)
        self._stale -= keys

    def instances_of(self, *classes: type) -> list[Any]:
        """Among the objects that the notebook knows, in an order that is the same on every rank."""
        known = {**self._adopted, **self.objects} if self._adopted else self.objects
        wanted = {cls for cls in set(map(type, known.values())) if issubclass(cls, classes)}
        found = [number for number, each in known.items() if type(each) in wanted] if wanted else []
        return [known[number] for number in sorted(found)]

    def provide(self, values: dict[str, Any]) -> None:
        """Variables of the rank's own, which don't go back unless the code binds them."""
        self.namespace.update(values)
        self._agree_on(values, [])

    def _agree_on(self, names: Iterable[str], objects: list[Any]) -> None:
        """The notebook and this rank now have the same in these."""
        for name in names:
            self._variables.pop(name, None)
            self._variables.update({name: self.namespace[name]} if name in self.namespace else {})
        self._snapshot.renew(objects)
        self._stale -= set(map(id, objects))

    def asked_for(self) -> dict[int, Any] | None:
        """By id, the objects whose changes are to go back, or None for all."""
        if (names := self._names_asked_for()) is None:
            return None
        held = self._snapshot.reach().add(self.namespace[name] for name in names if name in self.namespace).objects
        numbers = self.work.numbers if isinstance(self.work, Fetch) else ()
        for known in (self.objects, self._adopted):
            held.update({id(known[number]): known[number] for number in numbers if number in known})
        return {**held, **self._snapshot.sharing_memory(held.values())}

    def _names_asked_for(self) -> Collection[str] | None:
        work = self.work
        return (
            work.names if isinstance(work, Fetch) else work.out if work.folds is None and type(work) is Cell else None
        )

    def reply(self, value: object, error: BaseException | None, peers: Peers, stays: bool) -> Reply:
        work, summary = self.work, (reply := Reply(self.namespace, self.objects, self._free_number)).summary
        reply.roots.update(self._variables, **(work.arguments() if isinstance(work, Call) else {}))
        asked_for = self.asked_for()
        changes = self._changes_to(asked_for, peers.left_out)
        bound, deleted = self._rebound()
        if isinstance(work, Cell) and work.folds is not None:  # its variables are the fold's results
            results = (*(bound if work.out is None else work.out), *work.gather)
            reply.add_gathered(dict.fromkeys(results) if self._leads else ())
            bound, deleted = [], []
        elif isinstance(work, Cell) and work.out and self._leads:
            summary.notes += [f"Rank 0 didn't bind `{name}`." for name in work.out if name not in self.namespace]

        gathers = work.gather if isinstance(work, Cell) and work.folds is None else ()
        names = [name for name in bound if name not in gathers]
        pickler = self._add_changes(reply, changes, names, peers)
        summary.deleted = deleted if self._leads else []
        if isinstance(work, Call):
            reply.losses.clear()  # of side effects, which nobody asked for
            reply.add_returned(value if self._leads or work.folds is None else None)
            summary.returned = self._held_by(value, changes)
        elif self._leads:
            reply.losses += self._snapshot.unreadable if asked_for != {} else []
            # With only some changes going back, the notebook's own object might be a stale one to show.
            if value is not None:
                reply.add_last_value(pickler if asked_for is None and work.folds is None else reply.copier(), value)
            summary.random_state, summary.next_hook_id = read_random_state(), RemovableHandle.next_id
            summary.import_path = [str(entry) for entry in sys.path if entry not in self._import_path]
        reply.add_gathered(gathers, same_definitions=names)
        if error:
            reply.add(reply.copier(), ("error",), error, count_losses=False)
        if peers.has_split and not isinstance(work, Call):
            summary.name_digests = self._digests_of_own_values(names, changes, asked_for, peers.left_out)
        if stays:
            up_to_date = set(self._stale if asked_for is None else self._stale & asked_for.keys())
            summary.settled_numbers, summary.settled_names = self.numbers_of(up_to_date), [*bound, *deleted, *gathers]
            new = self._adopt(reply, pickler, changes, names)
            self._delivery = _Delivery(summary.settled_names, [each.target for each in changes], new, up_to_date)
        return reply

    def _digests_of_own_values(
        self, names: list[str], changes: list[Change], asked_for: Collection[int] | None, left_out: Collection[int]
    ) -> dict[str, bytes]:
        """By variable, for what this rank made itself. The notebook gets the lead's, and says if others differ."""
        made = {id(each) for number, each in {**self.objects, **self._adopted}.items() if number >= LABELS_START}
        targets = {id(change.target) for change in changes}
        earlier = [
            name
            for name, each in self.namespace.items()
            if id(each) in made and (asked_for is None or id(each) in asked_for)
            if not (self._leads and targets.isdisjoint(reachable(each)))
        ]
        numbers = self._snapshot.numbers
        digest = _Digests(self.namespace, {key: numbers[key] for key in numbers.keys() - made} if made else numbers)
        values = {name: self.namespace[name] for name in (*names, *earlier) if name not in self._temporaries}
        digests = {name: digest(each) for name, each in values.items() if id(each) not in left_out}
        return {name: each for name, each in digests.items() if each}

    def _changes_to(self, wanted: Collection[int] | None, left_out: Collection[int]) -> list[Change]:
        if wanted is None:
            return self._snapshot.changes((lambda key: key not in left_out) if left_out else None)
        return self._snapshot.changes(lambda key: key in wanted and key not in left_out) if wanted else []

    def _rebound(self) -> tuple[list[str], list[str]]:
        """The variables that are to go back: those that were bound, and those that were deleted."""
        work, asked_for = self.work, self._names_asked_for()
        updates = dict(self._snapshot.rebound(self._variables, self.namespace))
        if isinstance(work, Cell):  # `rank = dist.get_rank()` binds the very object that was there
            binds = {*(name for code in work.codes() for name in code_names(code).binds), *(work.out or ())}
            updates.update({name: None for name in work.context_names if name in binds and name in self.namespace})
        names = [name for name in updates if asked_for is None or name in asked_for]
        return [name for name in names if name in self.namespace], [
            name for name in names if name not in self.namespace
        ]

    def _add_changes(self, reply: Reply, changes: list[Change], names: list[str], peers: Peers) -> ReturningPickler:
        if peers.offer and changes:
            changes = self._not_sent_by_others(reply, changes, peers.offer)
        pickler = ReturningPickler(self.namespace, reply.memory.refer, {})
        shows_own_objects = self._leads and isinstance(self.work, Cell) and self.work.out is None
        if not (changes or names or shows_own_objects):
            return pickler
        pickler.numbers, pickler.same_definitions = dict(self._snapshot.numbers), () if self._leads else names
        reply.add_changes(pickler, [change for change in changes if change.kind is Kind.ELEMENTS])
        # A new view of the notebook's memory comes back as just that.
        pickler.refer = lambda extent: self._snapshot.holder_of(extent) or reply.memory.refer(extent)
        reply.add_changes(pickler, [change for change in changes if change.kind is not Kind.ELEMENTS])
        for name in names if self._leads else ():
            reply.add_named(pickler, ("name", name), name, self.namespace[name])
        return pickler

    def _not_sent_by_others(
        self, reply: Reply, changes: list[Change], offer: Callable[[set[bytes]], set[bytes]]
    ) -> list[Change]:
        """Replicas of a model are equal, and one of them is enough."""
        numbers, by_target = self._snapshot.numbers, defaultdict(list)
        for change in changes:
            by_target[numbers[id(change.target)]].append(change)
        counterparts = self._snapshot.counterparts
        digest = _Digests(self.namespace, {**counterparts, **numbers} if counterparts else numbers)
        reply.summary.digests = digests = {number: digest(each) or os.urandom(16) for number, each in by_target.items()}
        taken = offer(set(digests.values())) if digest.byte_count >= WORTH_OFFERING_BYTES else set()
        return [change for number, each in by_target.items() if digests[number] not in taken for change in each]

    def _held_by(self, value: object, changes: list[Change]) -> set[int]:
        held = reachable(value) if changes else {}
        memory = {extent_of(each)[:3] for each in held.values() if type(each) not in ATOMS and is_in_memory(each)}
        targets = (change.target for change in changes)
        found = (each for each in targets if id(each) in held or (is_in_memory(each) and extent_of(each)[:3] in memory))
        return {self._snapshot.numbers[id(each)] for each in found}

    def _adopt(
        self, reply: Reply, pickler: ReturningPickler, changes: list[Change], names: list[str]
    ) -> dict[int, Any]:
        """Number the new objects by where they are, so that the notebook's copy stands for one on every rank."""
        numbers = self._snapshot.numbers
        roots = [(f"{self._free_number} {name}", self.namespace[name]) for name in names]
        for change in (each for each in changes if each.kind not in OF_CONTENTS):
            for index, (place, value) in enumerate(change.values()):
                step = repr(place) if type(place) in ATOMS else numbers.get(id(place), index)
                roots.append((f"{self._free_number} {numbers[id(change.target)]} {change.kind} {step}", value))
        new = dict(_labelled(roots, numbers))
        allocations = {
            label + 1: whole for label, each in new.items() if (whole := larger_allocation(each)) is not None
        }
        held = set(map(id, new.values()))
        allocations = {
            label: each
            for label, each in allocations.items()
            if id(each) not in held and not self._snapshot.holder_of(extent_of(each))
        }
        for index, each in enumerate(self._snapshot.vacated(changes) if self._leads else ()):
            allocations.update(_labelled([(f"{self._free_number} vacated {index}", each)], numbers))
        if self._leads and allocations:  # or a view of the rest that is asked for later would be a copy
            reply.add(pickler, ("allocations",), list(allocations.values()))
        new.update(allocations)
        if self._leads:
            new = {label: each for label, each in new.items() if id(each) in pickler.numbers}
        reply.summary.adopted = {
            label: pickler.numbers[id(each)] if self._leads else None for label, each in new.items()
        }
        return new

    def unsent(self, also_changed: Iterable[int], left_out: Collection[int]) -> Unsent:
        """For a kept rank, before it replies. Objects are given by id."""
        if not isinstance(self.work, Fetch):
            self._stale |= {id(each.target) for each in self._changes_to(None, {*self._stale, *left_out})}
            self._stale |= self._snapshot.numbers.keys() & also_changed
        names = {name: name in self.namespace for name, _ in self._snapshot.rebound(self._variables, self.namespace)}
        # The notebook may have one of its own under such a name, and must hear if the name is deleted later.
        self._variables.update(dict.fromkeys(names.keys() - self._variables.keys(), object()))
        return Unsent(self.numbers_of(self._stale), names)

    def confirm(self, was_taken: bool) -> None:
        """A reply counts as sent only once the notebook says that it has applied it."""
        delivery, self._delivery = self._delivery, None
        if delivery and was_taken:
            if self._leads:
                self.objects.update(delivery.new)
                self._snapshot.watch(delivery.new)
            else:
                self._adopted.update(delivery.new)
                self._snapshot.counterparts.update({id(each): label for label, each in delivery.new.items()})
            self._agree_on(delivery.names, delivery.changed)
            self._stale -= delivery.up_to_date

    def numbers_of(self, keys: Iterable[int]) -> set[int]:
        numbers = self._snapshot.numbers
        return {numbers[key] for key in keys if key in numbers}


class _Digests:
    """Equal on two ranks if the value is."""

    def __init__(self, namespace: dict[str, Any], numbers: dict[int, int]) -> None:
        self.byte_count = 0
        self._pickler = Comparer(namespace, self._summarize, numbers)

    def _summarize(self, extent: Extent) -> bytes:
        self.byte_count += extent.stop - extent.start
        return extent.digest()

    def __call__(self, value: object) -> bytes:
        try:
            pickled = self._pickler.pickled(value)
        except Exception:  # sending it will fail too, and say so
            return b""
        self.byte_count += len(pickled.body)
        return pickled.digest()


def _labelled(roots: list[tuple[str, Any]], numbers: Container[int]) -> Iterator[tuple[int, Any]]:
    """The objects without a number that the roots lead to, each with one that follows from its path and its kind."""
    queue, seen = deque(roots), dict[int, Any]()
    while queue:
        path, value = queue.popleft()
        cls = type(value)
        if cls in ATOMS or value is Mark.REMOVED or id(value) in seen or id(value) in numbers or is_scope(value):
            continue
        seen[id(value)] = value
        form = (tuple(value.shape), value.dtype) if is_in_memory(value) else ()
        label = LABELS_START + 2 * xxhash.xxh3_64_intdigest(f"{path} {cls.__name__} {form}".encode(errors="replace"))
        if is_stateful(value):
            yield label, value
        elif not issubclass(cls, (tuple, frozenset, MethodType)):
            continue
        steps = Counter[str]()
        closure = [("cell", each) for each in getattr(value, "__closure__", None) or ()] if cls in DEFINITIONS else []
        for step, member in (*members(value), *closure):
            steps[step] += 1
            queue.append((f"{label}{step}{steps[step]}", member))


def _parts_of(modules: Collection[str], objects: dict[int, Any]) -> Iterator[Any]:
    for each in objects.values() if modules else ():
        if issubclass(type(each), (ModuleType, type)) and getattr(each, "__module__", each.__name__) in modules:
            yield each
