"""In-place changes, as a rank describes them and the notebook applies them."""

from __future__ import annotations

import array
from collections import OrderedDict, deque
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

OF_NUMBERS = (bytearray, array.array)
COLLECTIONS = (list, deque, set, *OF_NUMBERS)


class Change(NamedTuple):
    action: Callable[..., None]
    target: Any
    arguments: tuple[Any, ...]

    def apply(self) -> None:
        self.action(self.target, *self.arguments)


# These go through the built-in base's methods: a subclass may forbid or redirect its own.


def builtin_base(cls: type) -> Any:
    return next(base for base in COLLECTIONS if issubclass(cls, base))


def set_items(target: Any, items: list[Any]) -> None:
    base = builtin_base(type(target))
    if base is array.array:
        del target[:]
    else:
        base.clear(target)
    (base.update if base is set else base.extend)(target, items)


def update_mapping(target: dict[Any, Any], updates: list[tuple[Any, Any]], removed: list[Any]) -> None:
    base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
    for key in removed:
        if base.__contains__(target, key):
            base.__delitem__(target, key)
    for key, value in updates:
        base.__setitem__(target, key, value)


def replace_mapping(target: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    update_mapping(target, items, list(dict.keys(target)))


def update_attributes(target: Any, updates: list[tuple[str, Any]], removed: list[str]) -> None:
    if not isinstance(target, type):
        update_mapping(attributes_of(target), updates, removed)
        return
    for name in set(removed).intersection(vars(target)):
        type.__delattr__(target, name)
    for name, value in updates:
        type.__setattr__(target, name, value)


def attributes_of(target: object) -> Any:
    return object.__getattribute__(target, "__dict__")


def set_class(target: object, cls: type) -> None:
    object.__setattr__(target, "__class__", cls)


def set_body(target: FunctionType, code: CodeType, defaults: Any, keyword_defaults: Any) -> None:
    target.__code__, target.__defaults__, target.__kwdefaults__ = code, defaults, keyword_defaults


def set_state(target: Any, state: Any, setter: Callable[[Any, Any], None] | None = None) -> None:
    """What unpickling does with an object's state."""
    if setter:
        setter(target, state)
    elif hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        if attributes:
            attributes_of(target).update(attributes)
        for name, value in (slots or {}).items():
            object.__setattr__(target, name, value)


def become(target: Any, make: Callable[..., Any], arguments: tuple[Any, ...], state: Any, setter: Any) -> None:
    """For an object that can only be built anew: build it, and have the old one take its place."""
    twin = make(*arguments)
    if state is not None:
        set_state(twin, state, setter)
    if isinstance(target, np.ndarray):  # its __setstate__ would free the memory under its views
        target[...] = twin
    elif hasattr(twin, "_mgr"):  # a pandas object, whose attributes point back at their owner
        target.__setstate__(twin.__getstate__())
    else:
        set_class(target, type(twin))
        replace_mapping(attributes_of(target), list(attributes_of(twin).items()))


def write_memory(target: Any, value: Any) -> None:
    """Write through the memory that `target` has, so that its views in the notebook see it too."""
    strides = target.stride() if isinstance(target, torch.Tensor) else target.strides
    distinct = (*(slice(None) if stride else slice(1) for stride in strides), ...)  # expanded dimensions repeat
    if isinstance(target, torch.Tensor):
        with torch.inference_mode():
            target[distinct].copy_(value[distinct])
    else:
        target[distinct] = value[distinct]


def set_data(target: torch.Tensor, value: torch.Tensor) -> None:
    target.data = value.to(target.device)
    if target.grad is not None and target.grad.dtype != target.dtype:
        target.grad = None


def set_gradient(target: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None) -> None:
    if target.is_leaf:
        target.requires_grad_(requires_grad)
        if grad is not None and grad.device != target.device:
            grad.data = grad.data.to(target.device)
        target.grad = grad
