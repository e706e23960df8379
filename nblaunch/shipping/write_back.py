"""What a cell did, for the notebook to do likewise."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch

from nblaunch import phrases
from nblaunch.shipping import rules
from nblaunch.shipping.changes import Change, write_memory
from nblaunch.shipping.graph import reachable
from nblaunch.shipping.memory import Extent
from nblaunch.shipping.names import code_names
from nblaunch.shipping.placeholders import Unreturned, describe
from nblaunch.shipping.randomness import read_random_state
from nblaunch.shipping.reply import Reply
from nblaunch.shipping.returning import ReturningPickler
from nblaunch.shipping.watching.baseline import Baseline
from nblaunch.shipping.work import Cell


def bound_names(cell: Cell, baseline: Baseline, namespace: dict[str, Any]) -> list[str]:
    """`rank = dist.get_rank()` binds the very object that was there, so for such names the code is asked."""
    binds = {name for code in cell.codes() for name in code_names(code).binds}
    names = [*baseline.rebound_names(namespace), *(name for name in cell.context_names if name in binds)]
    return [name for name in dict.fromkeys(names) if name in namespace and name not in cell.skipped]


def add_write_back(reply: Reply, cell: Cell, baseline: Baseline, value: object) -> list[Change]:
    """Returns the changes that were added."""
    namespace, summary = reply.namespace, reply.summary
    found = _without_shards(baseline.changes(), baseline, reply) if cell.out != () else []
    names = bound_names(cell, baseline, namespace)
    summary.deleted = [name for name in baseline.variables if name not in namespace and name not in cell.skipped]
    if cell.out is not None:
        wanted = reachable(*(namespace[name] for name in cell.out if name in namespace))
        found = [change for change in found if id(change.target) in wanted]
        names = [name for name in cell.out if name in names or name in cell.context_names]
        summary.deleted = [name for name in summary.deleted if name in cell.out]
        summary.notes += [f"Rank 0 didn't bind `{name}`." for name in cell.out if name not in namespace]

    def refer(extent: Extent) -> object:
        return baseline.holder_of(extent) or reply.memory.refer(extent)

    reply.roots.update(baseline.variables)
    pickler = ReturningPickler(namespace, reply.memory.refer, dict(baseline.numbers) if cell.out != () else {})
    reply.add_changes(pickler, [change for change in found if change.action is write_memory])
    temporary = set(reply.numbered)  # views that were made for the purpose
    if cell.out is None:  # every write goes back, so a new view of the notebook's memory can be just that
        pickler.refer = refer
    reply.add_changes(pickler, [change for change in found if change.action is not write_memory])
    for name in names:
        if name not in cell.gather:
            reply.add_named(pickler, ("name", name), name, namespace[name])
    summary.adopted = {number for number, each in reply.numbered.items() if not isinstance(each, tuple)} - temporary
    # With only some changes going back, the notebook's own object might be a stale one to show.
    add_last_value(reply, pickler if cell.out is None else reply.copier(), value)
    summary.random_state = read_random_state() if cell.out != () else None
    summary.import_path = [str(entry) for entry in sys.path if entry not in baseline.import_path]
    return found


def add_last_value(reply: Reply, pickler: ReturningPickler, value: object) -> None:
    if value is not None and not (reply.add(pickler, ("value",), value, count_losses=False) and not pickler.losses):
        reply.add(pickler, ("value",), Unreturned(describe(value), text=repr(value)))


def _without_shards(found: list[Change], baseline: Baseline, reply: Reply) -> list[Change]:
    sharded = [value for value in reply.objects.values() if _is_sharded(value)]
    if not sharded:
        return found
    untouched = reachable(*(each for each in sharded if isinstance(each, torch.nn.Module)))
    for each in (each for each in sharded if isinstance(each, torch.optim.Optimizer)):  # but not their parameters
        lists = (group["params"] for group in each.param_groups)
        untouched.update(
            {id(part): part for part in (each, each.state, *each.state.values(), *each.param_groups, *lists)}
        )
    names = phrases.quoted(name for name, value in baseline.variables.items() if id(value) in untouched) or "a model"
    reply.summary.notes.append(f"The ranks' copy of {names} was still sharded, so the notebook's is as it was.")
    return [change for change in found if id(change.target) not in untouched]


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
