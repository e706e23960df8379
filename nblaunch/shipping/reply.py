"""Pack what a rank sends back.

Each value is a pickle of its own, so that one which fails to load costs nothing else.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from types import FunctionType, ModuleType
from typing import Any

import torch

from nblaunch.events import Parcel
from nblaunch.shipping import changes, rules
from nblaunch.shipping.arrays import is_dense
from nblaunch.shipping.arrival import Arrival
from nblaunch.shipping.baseline import Baseline
from nblaunch.shipping.changes import Change
from nblaunch.shipping.graph import find_paths, reachable
from nblaunch.shipping.kinds import is_stateful
from nblaunch.shipping.memory import Extent, Outgoing
from nblaunch.shipping.names import code_names
from nblaunch.shipping.parcel import file_for, write_parcel
from nblaunch.shipping.pickler import Pickled
from nblaunch.shipping.placeholders import Unreturned, describe
from nblaunch.shipping.randomness import RandomState, read_random_state
from nblaunch.shipping.returning import Loss, ReturningPickler
from nblaunch.shipping.work import Call, Cell

_MOST_PARTS = 64
_MOST_BATCHES = 500
_MOST_NAMED = 5


@dataclass
class Summary:
    notes: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    import_path: list[str] = field(default_factory=list)
    random_state: RandomState | None = None
    value_type: type | None = None  # of a returned tuple, list or dict, whose items travel one by one


class Reply:
    def __init__(self, arrival: Arrival, baseline: Baseline | None) -> None:
        """Only rank 0 has a baseline, so only its changes go back."""
        self._arrival, self._baseline = arrival, baseline
        self._memory = Outgoing()
        self._pickles: dict[Hashable, Pickled] = {}
        self._summary = Summary()
        self._next_number = len(arrival.objects)
        self._numbered: list[object] = []  # kept alive, so that their ids stay theirs
        self._losses: list[Loss] = []
        self._roots: dict[str, Any] = {}

    def add_outcome(self, value: object) -> None:
        work = self._arrival.work
        if isinstance(work, Call):
            self._add_returned(value)
            if self._baseline:
                self._add_unreturned_changes(work, self._baseline, value)
            return
        if self._baseline:
            self._add_write_back(work, self._baseline, value)
        namespace, copier = self._arrival.namespace, self._copier()
        copier.same_definitions = work.out is None
        for name in work.gather:
            if name in namespace:
                self._add_named(copier, ("gather", name), name, namespace[name])

    def add_error(self, error: BaseException) -> None:
        self._add(self._copier(), ("error",), error, count_losses=False)

    def parcel(self, spill_folder: str) -> Parcel:
        if self._losses:
            self._summary.notes.append(self._describe_losses())
        pickles = {("summary",): Pickled(pickle.dumps(self._summary), [], self._next_number), **self._pickles}
        return write_parcel(pickles, self._memory, file_for(spill_folder))

    def _copier(self) -> ReturningPickler:
        """For values that are to be copies. Only their code is the notebook's own."""
        numbers = {
            id(value): number
            for number, value in self._arrival.objects.items()
            if isinstance(value, (type, FunctionType)) or type(value) is object
        }
        return ReturningPickler(self._arrival.namespace, self._memory.refer, numbers)

    def _add(self, pickler: ReturningPickler, key: Hashable, value: object, count_losses: bool = True) -> bool:
        extent_count = len(self._memory.extents)
        pickler.losses.clear()
        try:
            pickled = pickler.pickled(value)
        except Exception:
            del self._memory.extents[extent_count:]
            return False
        self._pickles[key] = pickled._replace(first_number=self._next_number)
        memo = pickler.memo.copy()
        for index, each in sorted(memo.values(), key=itemgetter(0)):
            if is_stateful(each) or (isinstance(each, tuple) and not pickler.numbers.keys().isdisjoint(map(id, each))):
                pickler.numbers[id(each)] = self._next_number + index
                self._numbered.append(each)
        self._next_number += len(memo)
        self._losses += pickler.losses if count_losses else []
        return True

    def _add_named(self, pickler: ReturningPickler, key: Hashable, name: str, value: object) -> None:
        self._roots[name] = value
        if not self._add(pickler, key, value):
            self._add(pickler, key, Unreturned(describe(value)))
            self._losses.append(Loss(value, ""))

    def _describe_losses(self) -> str:
        losses = {id(loss.value): loss for loss in self._losses}
        paths = find_paths((loss.value for loss in losses.values()), self._roots, self._arrival.namespace)
        by_variable = {paths[key].variable if key in paths else "": key for key in reversed(losses)}
        named = [
            f"`{paths[key].text}` ({describe(losses[key].value)})" if key in paths else describe(losses[key].value)
            for key in reversed(by_variable.values())
        ]
        more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
        return f"Couldn't come back from the ranks: {', '.join(named[:_MOST_NAMED])}{more}."

    # A function

    def _add_returned(self, value: Any) -> None:
        copier = self._copier() if value is not None else None
        if copier and _has_few_parts(value):
            self._summary.value_type = type(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._add_named(copier, ("part", key), f"result[{key!r}]", item)
        elif copier:
            self._add_named(copier, ("value",), "result", value)

    def _add_unreturned_changes(self, call: Call, baseline: Baseline, value: object) -> None:
        found = [change for change in baseline.changes() if change.action is not changes.set_gradient]
        rebound = _rebound_names(self._arrival.namespace, baseline)
        if not found and not rebound:
            return
        returned = reachable(value)
        returned_memory = {_memory_of(each) for each in returned.values()} - {None}
        found = [
            change
            for change in found
            if id(change.target) not in returned and _memory_of(change.target) not in returned_memory
        ]
        changed, filled = (
            {id(each.target) for each in found if _is_public(each)},
            {id(each.target) for each in found if _is_data(each)},
        )
        variables = {**self._arrival.namespace, **call.arguments()}
        lost = {
            name: each
            for name, each in variables.items()
            if not name.startswith("__")
            and not isinstance(each, (ModuleType, FunctionType))
            and id(each) not in returned
            if name in rebound
            or (id(each) in changed and not isinstance(each, type))
            or (filled and not filled.isdisjoint(reachable(each)))
        }
        copier = self._copier()
        for name, each in lost.items():
            self._add(copier, ("changed", name), each, count_losses=False)

    # A cell

    def _add_write_back(self, cell: Cell, baseline: Baseline, value: object) -> None:
        namespace = self._arrival.namespace
        found = self._without_shards(baseline.changes(), baseline)
        bound = {name for code in cell.codes() for name in code_names(code).binds}
        names = _rebound_names(namespace, baseline) + [name for name in cell.context_names if name in bound]
        self._summary.deleted = [name for name in baseline.variables if name not in namespace]
        if cell.out is not None:
            wanted = reachable(*(namespace[name] for name in cell.out if name in namespace))
            found = [change for change in found if id(change.target) in wanted]
            names = [name for name in cell.out if name in names or name in cell.context_names]
            self._summary.deleted = [name for name in self._summary.deleted if name in cell.out]
            self._summary.notes += [f"Rank 0 didn't bind `{name}`." for name in cell.out if name not in namespace]

        self._roots.update(baseline.variables)
        pickler = ReturningPickler(namespace, self._memory.refer, baseline.numbers)
        self._add_changes(pickler, [change for change in found if change.action is changes.write_memory])

        def refer(extent: Extent) -> object:
            return baseline.holder_of(extent) or self._memory.refer(extent)

        if cell.out is None:  # every write goes back, so a new view of the notebook's memory can be just that
            pickler.refer = refer
        self._add_changes(pickler, [change for change in found if change.action is not changes.write_memory])
        for name in dict.fromkeys(names):
            if name in namespace and name not in cell.gather:
                self._add_named(pickler, ("name", name), name, namespace[name])
        if value is not None and not (self._add(pickler, ("value",), value, count_losses=False) and not pickler.losses):
            self._add(pickler, ("value",), Unreturned(describe(value), {"_text": repr(value)}))
        self._summary.random_state = read_random_state()
        self._summary.import_path = [str(entry) for entry in sys.path if entry not in baseline.import_path]

    def _add_changes(self, pickler: ReturningPickler, found: list[Change]) -> None:
        size = len(found) // _MOST_BATCHES + 1
        for start in range(0, len(found), size):
            batch = found[start : start + size]
            targets = tuple(pickler.numbers[id(change.target)] for change in batch)
            if self._add(pickler, ("changes", targets, self._next_number), batch):
                continue
            if len(batch) == 1:
                self._losses.append(Loss(batch[0].target, ""))
            else:
                self._add_changes(pickler, batch)

    def _without_shards(self, found: list[Change], baseline: Baseline) -> list[Change]:
        sharded = [value for value in self._arrival.objects.values() if _is_sharded(value)]
        if not sharded:
            return found
        untouched = reachable(*(each for each in sharded if isinstance(each, torch.nn.Module)))
        optimizers = [each for each in sharded if isinstance(each, torch.optim.Optimizer)]
        for each in optimizers:  # their parameters are the model's affair
            parts = (
                each,
                each.state,
                *each.state.values(),
                *each.param_groups,
                *(g["params"] for g in each.param_groups),
            )
            untouched.update({id(part): part for part in parts})
        names = [name for name, value in baseline.variables.items() if id(value) in untouched]
        listed = ", ".join(f"`{name}`" for name in names) or "a model"
        self._summary.notes.append(f"The ranks' copy of {listed} was still sharded, so the notebook's is as it was.")
        return [change for change in found if id(change.target) not in untouched]


def _has_few_parts(value: Any) -> bool:
    if type(value) not in (tuple, list, dict) or len(value) > _MOST_PARTS:
        return False
    return not isinstance(value, dict) or all(type(key) is str for key in value)


def _rebound_names(namespace: Mapping[str, Any], baseline: Baseline) -> list[str]:
    before = baseline.variables
    return [
        name
        for name, value in namespace.items()
        if not name.startswith("__") and (name not in before or not baseline.is_same(before[name], value))
    ]


def _memory_of(value: Any) -> int | None:
    return (
        value.data_ptr() if isinstance(value, torch.Tensor) and is_dense(value) and value.device.type != "xla" else None
    )


def _is_data(change: Change) -> bool:
    return change.action in (changes.write_memory, changes.set_data, changes.become)


def _is_public(change: Change) -> bool:
    """Not a cache being filled, a generator being drawn from or a module being put in training mode."""
    if change.action is changes.update_attributes:
        return any(not name.startswith("_") and name != "training" for name, _ in change.arguments[0])
    return change.action is not changes.set_state or type(change.target).__module__.startswith("sklearn")


def _is_sharded(value: object) -> bool:
    parameters: Iterable[object]
    if isinstance(value, torch.nn.Module):
        parameters = value.parameters()
    elif isinstance(value, torch.optim.Optimizer):
        if "sharded" in vars(value):
            return True
        parameters = (parameter for group in value.param_groups for parameter in group["params"])
    else:
        return False
    return "torch.distributed.fsdp" in sys.modules and any(
        rules.kind(type(each)) == "torch.DTensor" or hasattr(each, "_fsdp_flattened") for each in parameters
    )
