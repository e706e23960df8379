"""Collectives on Python values. They meet in the notebook, so they work on any back end and can't hang unseen."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from nblaunch import events
from nblaunch.ranks import across_commands
from nblaunch.ranks.context import Context, current, rank, world_size
from nblaunch.shipping.memory import Outgoing
from nblaunch.shipping.parcel import Reader, file_for, write_parcel
from nblaunch.shipping.pickler import Pickler

T = TypeVar("T")

_OPERATIONS = ("sum", "mean", "min", "max")
_NOTHING = object()
_held = threading.local()


def _meet(operation: str, contribution: object = _NOTHING) -> list[Any]:
    """Wait for every rank, and return what those that contributed gave, in rank order."""
    context = current()
    if context is None or context.world_size == 1:
        return [] if contribution is _NOTHING else [contribution]
    parcel = None if contribution is _NOTHING else _pack(contribution, context)
    with parcel.file if parcel else contextlib.nullcontext():
        if context.independent:
            parcels = across_commands.meet(operation, parcel)
        else:
            parcels = context.link.ask(events.Meeting(operation, parcel))
    return [_unpack(each, context, context.device) for each in parcels if each]


def _pack(value: object, context: Context) -> events.Parcel:
    memory = Outgoing()
    pickler = Pickler(context.namespace, memory.refer)
    pickler.same_definitions = context.namespace
    try:
        return write_parcel({"value": pickler.pickled(value)}, memory, file_for(context.spill_folder))
    finally:
        pickler.forget()


def _unpack(parcel: events.Parcel, context: Context, device: torch.device) -> Any:
    with parcel.file:
        return Reader(parcel, context.namespace, device=device).load("value")


def barrier() -> None:
    """Wait until every rank is here."""
    _meet("barrier()")


def broadcast(obj: T, src: int = 0) -> T:
    """Rank `src`'s value, on every rank."""
    if src not in range(world_size()):
        raise ValueError(f"src must be a rank from 0 to {world_size() - 1}, not {src!r}.")
    received: list[T] = _meet(f"broadcast(src={src})", obj if rank() == src else _NOTHING)
    return obj if rank() == src else received[0]


def gather(obj: T) -> list[T]:
    """Every rank's value in rank order, on every rank."""
    return _meet("gather()", obj)


def all_reduce(value: Any, op: str = "sum") -> Any:
    """The sum, mean, min or max over ranks of a number, array or tensor, or of a list, tuple or dict of them."""
    if op not in _OPERATIONS:
        raise ValueError(f"op must be one of {', '.join(map(repr, _OPERATIONS))}, not {op!r}.")
    return _combine(_meet(f"all_reduce(op={op!r})", value), value, op)


def _combine(values: list[Any], own: Any, op: str) -> Any:
    if isinstance(own, Mapping):
        if any(value.keys() != own.keys() for value in values):
            raise ValueError("all_reduce() needs the same keys on every rank.")
        return {key: _combine([value[key] for value in values], own[key], op) for key in own}
    if isinstance(own, (list, tuple)):
        items = [_combine(list(each[1:]), each[0], op) for each in zip(own, *values, strict=True)]
        return items if isinstance(own, list) else tuple(items)
    if len({tuple(getattr(value, "shape", ())) for value in values}) > 1:
        raise ValueError("all_reduce() needs the same shape on every rank.")
    choose: Mapping[str, Callable[[Any, Any], Any]] = {"min": min, "max": max}
    if isinstance(own, torch.Tensor):
        values = [torch.as_tensor(value).detach().to(own.device, copy=True) for value in values]
        choose = {"min": torch.minimum, "max": torch.maximum}
    elif isinstance(own, np.ndarray):
        choose = {"min": np.minimum, "max": np.maximum}
    if op in choose:
        return functools.reduce(choose[op], values)
    total = functools.reduce(operator.add, values, 0)  # starting from 0 makes booleans count
    return total / len(values) if op == "mean" else total


@contextlib.contextmanager
def rank_zero_first() -> Iterator[None]:
    """Rank 0 runs the block, and then the others do. It suits downloads and caches."""
    if rank() != 0:
        _meet("rank_zero_first()")
    yield
    if rank() == 0:
        _meet("rank_zero_first()")


class NamedLock:
    """It can be entered again by its holder, and it can be shipped."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        depths = vars(_held)
        depths[self._name] = depths.get(self._name, 0) + 1
        if depths[self._name] == 1 and (context := current()):
            try:
                context.link.ask(events.Acquire(self._name))
                across_commands.acquire(self._name)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        vars(_held)[self._name] -= 1
        if not vars(_held)[self._name] and (context := current()):
            across_commands.release(self._name)
            context.link.tell(events.Released(self._name))


def lock() -> contextlib.AbstractContextManager[None]:
    """One rank at a time runs the block. A holder that dies lets go."""
    return NamedLock("user")


def deposit(shards: object) -> None:
    context = current()
    assert context
    parcel = _pack(shards, context)
    with parcel.file:
        if context.independent:
            across_commands.deposit(parcel)
        else:
            context.link.tell(events.Deposited(parcel))


def collect() -> list[Any]:
    """Every rank's deposit, on the CPU."""
    context = current()
    assert context
    parcels = across_commands.collect() if context.independent else context.link.ask(events.Collect())
    return [_unpack(each, context, torch.device("cpu")) for each in parcels]
