"""Combine what several workers did to the same objects. It only decides, and changes nothing.

Changes to different places combine, and equal ones count once. The kinds of launch differ only in who wins a clash.
"""

from __future__ import annotations

import contextlib
import enum
import numbers
import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nblaunch.shipping.changes import Change, Kind, Mark, Updates, apply_changes, attributes_of
from nblaunch.shipping.elements import combine_arrays, combine_frames
from nblaunch.shipping.kinds import has_methods
from nblaunch.shipping.rules.libraries import is_same_tokenizer

_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence, torch.Generator)
_BY_NAME = (Kind.ATTRIBUTES, Kind.STATE, Kind.ENTRIES)


class Workers(enum.Enum):
    RANKS = enum.auto()  # they ran the same code, and the lowest wins
    FOLDS = enum.auto()  # each did work of its own, and none wins
    NOTEBOOK_AND_RUN = enum.auto()  # each did work of its own; the first has made its changes already, and wins


@dataclass
class Merged:
    changes: list[Change] = field(default_factory=list)  # to apply
    clashes: list[Change] = field(default_factory=list)  # one for each object, with the places that are in dispute
    # Equal numbers from separate work. They count once, though `total += 1` gives those too.
    repeats: list[Change] = field(default_factory=list)
    is_pooled: bool = False  # items or keys of several workers were put together


def is_generator(value: object) -> bool:
    return isinstance(value, _GENERATORS)


def significant(change: Change) -> Change | None:
    """Without what any use of an object changes, such as a generator's state, a gradient or a training mode."""
    if is_generator(change.target) or any(is_same_tokenizer(change.target, state) for _, state in change.updates[:1]):
        return None
    incidental: tuple[str, ...] = ()
    if change.kind in (Kind.ATTRIBUTES, Kind.STATE) and isinstance(change.target, torch.nn.Module):
        incidental = ("training",)
    elif change.kind is Kind.FIELDS and isinstance(change.target, torch.Tensor):
        incidental = ("grad",)
    updates = [each for each in change.updates if each[0] not in incidental] if incidental else change.updates
    return change._replace(updates=updates) if any(place is not Mark.ORDER for place, _ in updates) else None


def unseen_assignments(own: list[Change], others: list[Change]) -> list[Change]:
    """After `args.rank = rank`, rank 0 shows no change if it had 0 already. These say that it assigned that."""
    own_places, their_places = (
        {(id(each.target), place) for each in changes if each.kind in _BY_NAME for place, _ in each.updates}
        for changes in (own, others)
    )
    shared_out = {key for key, _ in own_places - their_places}  # each rank has places of its own in these
    found = []
    for change in (each for each in others if each.kind in _BY_NAME):
        target, updates = change.target, []
        for place, value in change.updates:
            if type(place) is not str or (id(target), place) in own_places:
                continue
            is_key = change.kind is Kind.ENTRIES
            old = (
                dict.get(target, place)
                if is_key
                else attributes_of(target).get(place, getattr(type(target), place, None))
            )
            if type(old) is type(value) and type(value) in (bool, int, str, torch.device):
                is_about_the_rank = "rank" in place.lower() or str(value).startswith(("cuda:", "xla:"))
                if is_about_the_rank or not (is_key or id(target) in shared_out):
                    updates.append((place, old))
                    own_places.add((id(target), place))
        found += [change._replace(updates=updates)] * bool(updates)
    return found


@dataclass
class Merger:
    workers: Workers
    equal: Callable[[Any, Any], bool]
    # An array or frame as this worker got it, or with None as the notebook sent it. None where that isn't known.
    original: Callable[[Any, int | None], Any]
    # For objects in dispute: by id, the parts of each model or other library object that they belong to.
    wholes: Callable[[list[Any]], Iterable[Mapping[int, Any]]]

    def merge(self, by_worker: Mapping[int, list[Change]]) -> Merged:
        by_target: defaultdict[int, dict[int, list[Change]]] = defaultdict(dict)
        for worker, changes in sorted(by_worker.items()):
            for change in changes:
                by_target[id(change.target)].setdefault(worker, []).append(change)
        results = {key: self._merge_or_clash(versions) for key, versions in by_target.items()}

        # Half of one training and half of another would be neither, and so would two studies' trials.
        doubtful = [_target(by_target[key]) for key, each in results.items() if each.clashes or each.repeats]
        for whole in self.wholes(doubtful) if doubtful else ():
            keys = [key for key in results if key in whole]
            if any(results[key].clashes or results[key].is_pooled for key in keys):
                winner = min(worker for key in keys for worker in by_target[key])
                results.update({key: self._one_or_none(by_target[key], winner) for key in keys})

        merged = Merged()
        # A view that only one worker has is written first, and then the array under it, with every worker's rows.
        for each in map(results.__getitem__, sorted(results, key=lambda key: len(by_target[key]))):
            merged.changes += each.changes
            merged.clashes += each.clashes
            merged.repeats += each.repeats
        return merged

    def _is_applied(self, worker: int) -> bool:
        return self.workers is Workers.NOTEBOOK_AND_RUN and worker == 0

    def _one_or_none(self, versions: dict[int, list[Change]], winner: int) -> Merged:
        standing = versions.get(winner, []) if self.workers is not Workers.FOLDS else []
        others = (changes for changes in versions.values() if not self._are_equal(changes, standing))
        clashes = next(([each] for changes in others for each in map(significant, changes) if each), [])
        return Merged(standing if self.workers is Workers.RANKS else [], clashes)

    def _are_equal(self, one: list[Change], other: list[Change]) -> bool:
        return len(one) == len(other) and all(
            a is b or (a.kind is b.kind and self.equal(a.updates, b.updates)) for a, b in zip(one, other, strict=True)
        )

    def _merge_or_clash(self, versions: dict[int, list[Change]]) -> Merged:
        try:
            return self._merge_object(versions)
        except Exception:  # it runs pandas and the user's `__eq__`, and hours of work are waiting for it
            return self._one_or_none(versions, min(versions))

    def _merge_object(self, versions: dict[int, list[Change]]) -> Merged:
        first, target = min(versions), _target(versions)
        if len(versions) > 1 and any(_replaces_the_whole(each) for changes in versions.values() for each in changes):
            if not all(self._are_equal(changes, versions[first]) for changes in versions.values()):
                return self._one_or_none(versions, first)
            repeats = [] if self.workers is Workers.RANKS else list(filter(significant, versions[first][:1]))
            return Merged([] if self._is_applied(first) else versions[first], repeats=repeats)

        by_kind: defaultdict[Kind, dict[int, Change]] = defaultdict(dict)
        for worker, changes in versions.items():
            for change in changes:
                earlier = by_kind[change.kind].get(worker)
                by_kind[change.kind][worker] = change._replace(updates=earlier[2] + change[2]) if earlier else change
        merged = Merged()
        for kind, of_kind in by_kind.items():
            (self._merge_elements if kind in (Kind.ELEMENTS, Kind.FRAME) else self._merge_places)(of_kind, merged)
        return self._one_or_none(versions, first) if merged.clashes and has_methods(target) else merged

    def _merge_elements(self, versions: dict[int, Change], merged: Merged) -> None:
        first, change = next(iter(versions.items()))
        if len(versions) == 1 and self.workers is Workers.NOTEBOOK_AND_RUN:
            merged.changes += [change] * (not self._is_applied(first))
            return
        are_replicas = self.workers is Workers.RANKS
        start = self.original(change.target, None)
        pairs = [(self.original(change.target, worker), each.updates[0][1]) for worker, each in versions.items()]
        if all(before is start for before, _ in pairs) and all(
            each is change or (are_replicas and self.equal(each.updates, change.updates)) for each in versions.values()
        ):
            merged.changes.append(change)
            return
        if start is None:
            combined = None
        elif change.kind is Kind.FRAME:
            combined = combine_frames(start, pairs, self.equal)
        else:
            combined = combine_arrays(start, pairs)
        if combined and (are_replicas or not combined.clashes):
            merged.changes.append(change._replace(updates=[(Mark.ALL, combined.value)]))
            merged.clashes += [change] * bool(combined.clashes)
            merged.repeats += [change] * bool(combined.repeats and not are_replicas)
        elif not combined and all(self.equal(each.updates, change.updates) for each in versions.values()):
            merged.changes += [change] * (not self._is_applied(first))
        else:
            merged.changes += [change] * are_replicas
            merged.clashes.append(change)

    def _merge_places(self, versions: dict[int, Change], merged: Merged) -> None:
        first, change = next(iter(versions.items()))
        if all(each is change for each in versions.values()) or (self.workers is Workers.RANKS and _adds_hooks(change)):
            merged.changes += [change] * (not self._is_applied(first))
            return
        by_place: defaultdict[Any, dict[int, Any]] = defaultdict(dict)
        for worker, each in versions.items():
            for place, value in each.updates:
                by_place[place][worker] = value
        updates: Updates = []
        clashes: Updates = []
        repeats: Updates = []
        for place, values in by_place.items():
            earliest, value = next(iter(values.items()))
            is_due = not self._is_applied(earliest)
            if len(values) == 1 or place is Mark.ORDER:
                pass
            elif place is Mark.TAIL and self.workers is not Workers.RANKS:
                value = [item for worker, items in values.items() if not self._is_applied(worker) for item in items]
                is_due = merged.is_pooled = True
            elif (pooled := self._pool(change.target, list(values.values()))) is not None:
                if self.workers is Workers.FOLDS:
                    value = pooled
                else:  # the first one's container may have other names
                    merged.changes.append(_additions(value, pooled))
                merged.is_pooled = True
            elif all(self.equal(value, other) for other in values.values()):
                repeats += [(place, value)] * (self.workers is not Workers.RANKS and _is_amount(value))
            else:
                clashes.append((place, value))
                is_due = self.workers is Workers.RANKS
            updates += [(place, value)] * is_due
        if change.kind is Kind.STATE:
            change = change._replace(detail={name: b for each in versions.values() for name, b in each.detail.items()})
        merged.changes += [change._replace(updates=updates)] * bool(updates)
        merged.clashes += filter(None, [significant(change._replace(updates=clashes))])
        merged.repeats += filter(None, [significant(change._replace(updates=repeats))])

    def _pool(self, owner: object, values: list[Any]) -> Any:
        """For `scores["auc"].append(...)`, where each worker's defaultdict made a container of its own."""
        pooled: Any = None
        if isinstance(owner, defaultdict) and owner.default_factory and type(values[0]) in _POOLED:
            with contextlib.suppress(Exception):
                pooled = owner.default_factory()
        if type(pooled) not in _POOLED or pooled or any(type(value) is not type(pooled) for value in values):
            return None
        as_folds = Workers.RANKS if self.workers is Workers.RANKS else Workers.FOLDS
        additions = {worker: [_additions(pooled, value)] for worker, value in enumerate(values)}
        merged = Merger(as_folds, self.equal, self.original, lambda _: ()).merge(additions)
        return None if merged.clashes or merged.repeats or apply_changes(merged.changes) else pooled


_POOLED = (list, set, dict, defaultdict)


def _additions(container: Any, fuller: Any) -> Change:
    if isinstance(container, list):
        return Change(Kind.ITEMS, container, [(Mark.TAIL, fuller[len(container) :])], len(container))
    if isinstance(container, set):
        return Change(Kind.MEMBERS, container, [(member, None) for member in fuller])
    return Change(Kind.ENTRIES, container, list(fuller.items()))


def _target(versions: dict[int, list[Change]]) -> Any:
    return next(iter(versions.values()))[0].target


def _replaces_the_whole(change: Change) -> bool:
    return change.kind not in (Kind.ELEMENTS, Kind.FRAME) and any(place is Mark.ALL for place, _ in change.updates)


def _adds_hooks(change: Change) -> bool:
    """Each rank counts torch's hooks for itself, so the same hook may be under another key on each."""
    hooks = (hook for key, hook in change.updates if type(key) is int)
    return type(change.target) is OrderedDict and any(map(callable, hooks))


def _is_amount(value: object) -> bool:
    return isinstance(value, (numbers.Number, np.ndarray, torch.Tensor)) and not isinstance(value, bool)
