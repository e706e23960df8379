"""A change to one object: which places in it got which values, and how to do the same to another copy of it."""

from __future__ import annotations

import array
import enum
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from nblaunch.shipping.arrays import view_like
from nblaunch.shipping.pickler import Pickler, Reduction

OF_NUMBERS = (bytearray, array.array)
SEQUENCES = (list, deque, *OF_NUMBERS)


class Mark(enum.Enum):
    """`resume` folders store these values."""

    REMOVED = "removed"  # in place of a value
    ALL = "all"  # the place that is the whole object
    TAIL = "tail"  # the place after a sequence's last item
    ORDER = "order"  # of a dict's keys


class Kind(enum.Enum):
    """Changes are applied in this order. `resume` folders store these values."""

    ELEMENTS = "elements"  # of an array or tensor, written through its memory
    LAYOUT = "layout"  # an array's shape and type, or a tensor's `.data`
    FRAME = "frame"
    CELLS = "cells"  # of an array of objects, by flat index
    ITEMS = "items"
    MEMBERS = "members"
    ENTRIES = "entries"
    FIELDS = "fields"  # slots, `__class__`, a closure's cell, a tensor's `.grad`
    ATTRIBUTES = "attributes"
    STATE = "state"  # what `__getstate__` gives
    RECIPE = "recipe"  # the call that builds the object


# Their value is copied into the target, and is no object of the user's.
OF_CONTENTS = (Kind.ELEMENTS, Kind.LAYOUT, Kind.FRAME)
Updates = list[tuple[Any, Any]]


class Change(NamedTuple):
    kind: Kind
    target: Any
    updates: Updates  # each place, and its value
    # For ITEMS, the length before. For STATE and RECIPE, the attributes that changed, and whether each was blank.
    detail: Any = None

    def values(self) -> Iterator[tuple[Any, Any]]:
        """The updates, with each item of a sequence at its index."""
        for place, value in self.updates:
            if self.kind is Kind.ITEMS and isinstance(place, Mark):
                yield from enumerate(value, self.detail if place is Mark.TAIL else 0)
            elif place is not Mark.ORDER:
                yield place, value


def apply_changes(changes: Iterable[Change]) -> list[tuple[Change, Exception]]:
    """Returns those that failed. The rest are made all the same."""
    order, failures = {kind: index for index, kind in enumerate(Kind)}, []
    for change in sorted(changes, key=lambda change: order[change.kind]):
        try:
            _APPLY[change.kind](change.target, change.updates, change.detail)
        except Exception as error:
            failures.append((change, error))
    return failures


def attributes_of(target: object) -> Any:
    return object.__getattribute__(target, "__dict__") if type(target).__dictoffset__ else {}


def builtin_base(cls: type) -> Any:
    """Changes go through its methods: a subclass may forbid or redirect its own."""
    return next(base for base in (*SEQUENCES, set, OrderedDict, dict) if issubclass(cls, base))


def is_blank(value: object) -> bool:
    """What `__getstate__` and `__setstate__` put in place of a value that they leave out."""
    return value is None or (type(value) in (list, tuple, dict, set, str, bytes) and not value)


def _write_elements(target: Any, updates: Updates, _: object) -> None:
    value = updates[0][1]
    strides = target.stride() if isinstance(target, torch.Tensor) else target.strides
    distinct = (*(slice(None) if stride else slice(1) for stride in strides), ...)  # expanded dimensions repeat
    if isinstance(target, torch.Tensor):
        with torch.inference_mode():
            target[distinct].copy_(value[distinct])
        return
    if isinstance(target.base, torch.Tensor) or isinstance(getattr(target.base, "base", None), torch.Tensor):
        target = view_like(target, target, 0)  # numpy would never thaw it, though a tensor's memory is writeable
    # A frozen array can still be changed through a view that was made before. numpy thaws one only after its base.
    frozen = [each for each in (target.base, target) if isinstance(each, np.ndarray) and not each.flags.writeable]
    frozen = [] if target.flags.writeable else frozen
    try:
        for each in frozen:
            each.flags.writeable = True
        target.view(np.ndarray)[distinct] = value[distinct]
    finally:
        for each in frozen:
            each.flags.writeable = False


def _set_layout(target: Any, updates: Updates, _: object) -> None:
    value = updates[0][1]
    if isinstance(target, np.ndarray):
        target.dtype, target.shape = value  # type: ignore[misc]
        return
    target.data = value.to(target.device)
    if target.grad is not None and (target.grad.dtype, target.grad.shape) != (target.dtype, target.shape):
        target.grad = None


def _set_frame(target: Any, updates: Updates, _: object) -> None:
    target.__setstate__(updates[0][1].__getstate__())


def _set_cells(target: Any, updates: Updates, _: object) -> None:
    cells = target.view(np.ndarray)
    for index, value in updates:
        cells[np.unravel_index(index, cells.shape)] = value


def _set_items(target: Any, updates: Updates, _: object) -> None:
    base = builtin_base(type(target))
    for place, value in updates:
        if place is Mark.ALL:
            base.__delitem__(target, slice(None)) if base is array.array else base.clear(target)
        if isinstance(place, Mark):
            base.extend(target, value)
        else:
            base.__setitem__(target, place, value)


def _set_members(target: Any, updates: Updates, _: object) -> None:
    for member, value in updates:
        (set.discard if value is Mark.REMOVED else set.add)(target, member)


def _set_entries(target: Any, updates: Updates, _: object = None) -> None:
    base = builtin_base(type(target))
    for key, value in sorted(updates, key=lambda update: update[0] is Mark.ORDER):
        if key is Mark.ORDER:
            present = {each: dict.__getitem__(target, each) for each in base.__iter__(target)}
            base.clear(target)
            for each in (*filter(present.__contains__, value), *present):
                base.__setitem__(target, each, present[each])
        elif value is not Mark.REMOVED:
            base.__setitem__(target, key, value)
        elif base.__contains__(target, key):
            base.__delitem__(target, key)


def _set_fields(target: Any, updates: Updates, _: object) -> None:
    for name, value in updates:
        if isinstance(target, np.ndarray) and name == "writeable":
            target.flags.writeable = value
        elif value is Mark.REMOVED:
            object.__delattr__(target, name)
        else:
            if isinstance(target, torch.Tensor) and isinstance(value, torch.Tensor) and value.device != target.device:
                value.data = value.data.to(target.device)  # a gradient follows its parameter
            object.__setattr__(target, name, value)


def _set_attributes(target: Any, updates: Updates, _: object) -> None:
    if not isinstance(target, type):
        _set_entries(attributes_of(target), updates)
        return
    for name, value in updates:
        if value is not Mark.REMOVED:
            type.__setattr__(target, name, value)
        elif name in vars(target):
            type.__delattr__(target, name)


def _unpickle_state(target: Any, state: Any, setter: Callable[[Any, Any], None] | None) -> None:
    if setter:
        setter(target, state)
    elif hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        attributes_of(target).update(attributes or {})
        for name, value in (slots or {}).items():
            object.__setattr__(target, name, value)


def _set_state(target: Any, updates: Updates, touched: dict[str, bool]) -> None:
    reduction, before = Reduction(*Pickler({}, repr).reduction(target)), dict(attributes_of(target))
    if updates[0][0] is Mark.ALL:
        state = updates[0][1]
    else:
        state = dict(reduction.state or {})
        _set_entries(state, updates)
    _unpickle_state(target, state, reduction.setter)
    if not reduction.setter:  # one of our rules, which leave nothing out
        _keep_what_was_left_out(target, before, touched, {place for place, _ in updates})
    removed = [(name, value) for name, value in updates if value is Mark.REMOVED and name in touched]
    _set_entries(attributes_of(target), removed)


def _rebuild(target: Any, updates: Updates, touched: dict[str, bool]) -> None:
    """For an object that can only be built anew: build it, and have the old one take its place."""
    make, arguments, state, setter = updates[0][1]
    twin, before = make(*arguments), dict(attributes_of(target))
    if state is not None:
        _unpickle_state(twin, state, setter)
    if isinstance(target, np.ndarray):  # its __setstate__ would free the memory under its views
        target[...] = twin
        return
    object.__setattr__(target, "__class__", type(twin))
    attributes_of(target).clear()
    attributes_of(target).update(attributes_of(twin))
    if hasattr(type(twin), "__del__"):  # which would free what the target has just taken over
        object.__setattr__(twin, "__class__", _Husk)
    _keep_what_was_left_out(target, before, touched, set())


class _Husk:
    pass


def _keep_what_was_left_out(target: object, before: dict[str, Any], touched: dict[str, bool], sent: set[Any]) -> None:
    """Unpickling resets every attribute, and also those that the other copy never had or never changed."""
    now = attributes_of(target)
    for name, value in before.items():
        if name not in sent and (name not in touched or (touched[name] and is_blank(now.get(name)))):
            now[name] = value


_APPLY: dict[Kind, Callable[[Any, Updates, Any], None]] = {
    Kind.ELEMENTS: _write_elements,
    Kind.LAYOUT: _set_layout,
    Kind.FRAME: _set_frame,
    Kind.CELLS: _set_cells,
    Kind.ITEMS: _set_items,
    Kind.MEMBERS: _set_members,
    Kind.ENTRIES: _set_entries,
    Kind.FIELDS: _set_fields,
    Kind.ATTRIBUTES: _set_attributes,
    Kind.STATE: _set_state,
    Kind.RECIPE: _rebuild,
}
