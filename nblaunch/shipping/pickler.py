"""cloudpickle, bound to one namespace, with arrays out of band and a table of rules."""

from __future__ import annotations

import io
import operator
import pickle
import pkgutil
import sys
from collections.abc import Callable, Container
from importlib import import_module
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
import xxhash

from nblaunch.modules import running_shell
from nblaunch.shipping import arrays, definitions, rules
from nblaunch.shipping.kinds import has_no_native_fields, is_stateful
from nblaunch.shipping.memory import PRIVATE, Extent, address
from nblaunch.shipping.placeholders import DEFINED, NAMESPACE, Unreturned, describe
from nblaunch.system import with_enough_stack


class Pickled(NamedTuple):
    body: bytes
    buffers: list[tuple[object, int]]  # each a reference to memory, and a length
    first_number: int = 0  # of the objects in it, for later pickles that refer to them

    def digest(self) -> bytes:
        """If memory was referred to by a summary of its content, equal digests mean equal values."""
        return xxhash.xxh3_128_digest(self.body + repr(self.buffers).encode())


class Reduction(NamedTuple):
    """What `__reduce__` gives."""

    make: Any
    arguments: tuple[Any, ...]
    state: Any = None
    items: Any = None
    entries: Any = None
    setter: Any = None


class _ModuleScope(NamedTuple):
    """Unpickles as the globals of the module."""

    module: ModuleType

    def __reduce__(self) -> Any:
        return vars, (self.module,)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Makes one pickle at a time. `memo` then holds the objects in it, numbered as its reader will number them."""

    memo: Any

    def __init__(self, namespace: dict[str, Any], refer: arrays.Refer, *tables: rules.Rules) -> None:
        self._body = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._body, 5, self._buffers.append)
        self.namespace = namespace
        self.refer = refer
        self.by_name = rules.process_wide_objects()
        self.same_definitions: Container[str] = ()  # names under which the reader has these functions and classes too
        self._rules = {kind: rule for table in (rules.EITHER_WAY, *tables) for kind, rule in table.items()}
        self._reducers: dict[type, Callable[[Any], Any] | None] = {}

    def pickled(self, value: object) -> Pickled:
        return with_enough_stack(lambda: self._pickled(value))

    def _pickled(self, value: object) -> Pickled:
        self.memo = {}
        self.globals_ref = dict[int, Any]()
        try:
            self.dump(value)
            return Pickled(self._body.getvalue(), [self._refer_to(buffer) for buffer in self._buffers])
        finally:
            self._body.seek(0)
            self._body.truncate()
            self._buffers.clear()

    def _refer_to(self, buffer: pickle.PickleBuffer) -> tuple[object, int]:
        data = np.frombuffer(buffer.raw(), np.uint8)
        extent = Extent(PRIVATE, address(data), address(data) + data.nbytes, data)
        return self.refer(extent) if data.nbytes else None, data.nbytes

    def forget(self) -> None:
        """Let go of the user's objects now. The pickler is in a cycle, so its own end may come much later."""
        self.memo = {}
        self.__dict__.clear()

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.by_name:
            return _import, self.by_name[id(value)]
        reducer = self.reducer_for(type(value))
        return reducer(value) if reducer else NotImplemented

    def reduction(self, value: Any) -> Any:
        """What pickle will make of `value`: ours if we have one, else cloudpickle's or the object's own."""
        reduction = Pickler.reducer_override(self, value)
        if reduction is not NotImplemented or isinstance(value, (type, FunctionType)):
            return reduction
        reducer = self.dispatch_table.get(type(value))
        return reducer(value) if reducer else value.__reduce_ex__(5)

    def reducer_for(self, cls: type) -> Callable[[Any], Any] | None:
        try:
            return self._reducers[cls]
        except KeyError:
            return self._reducers.setdefault(cls, self._find_reducer(cls))

    def _find_reducer(self, cls: type) -> Callable[[Any], Any] | None:
        if issubclass(cls, type):
            return self.reduce_class
        for base in cls.__mro__:
            if rule := self._rules.get(rules.kind(base)):
                return rule
        if issubclass(cls, torch.Tensor):
            return lambda tensor: arrays.reduce_tensor(tensor, self.refer)
        if issubclass(cls, np.ndarray):
            return lambda array: arrays.reduce_array(array, self.refer)
        ours: dict[type, Callable[[Any], Any]] = {
            FunctionType: self.reduce_function,
            CodeType: self.reduce_code,
            CellType: definitions.reduce_cell,
        }
        return ours.get(cls)

    def is_bound(self, definition: Any) -> bool:
        return self.namespace.get(definition.__qualname__) is definition

    def reduce_class(self, cls: type) -> Any:
        if definitions.is_importable(cls):
            return NotImplemented
        if cls.__qualname__ in self.same_definitions and self.is_bound(cls):
            return operator.getitem, (DEFINED, cls.__qualname__)
        return definitions.amend_class(cls, super().reducer_override(cls))

    def reduce_function(self, function: FunctionType) -> Any:
        # Checked first: with functools.wraps, a notebook's patch goes by the name of what it replaced.
        if function.__globals__ is self.namespace:
            if function.__qualname__ in self.same_definitions and self.is_bound(function):
                return operator.getitem, (DEFINED, function.__qualname__)
            return definitions.reduce_function(function, NAMESPACE, self.globals_to_carry(function.__code__))
        if self.can_be_imported(function):
            return NotImplemented
        if (compiled := rules.reduce_compiled(function)) is not NotImplemented:
            return compiled
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        if module and module.__name__ != "__main__" and vars(module) is function.__globals__:
            return definitions.reduce_function(function, _ModuleScope(module), {})
        return super().reducer_override(function)

    def reduce_code(self, code: CodeType) -> Any:
        return definitions.reduce_code(code)

    def can_be_imported(self, function: FunctionType) -> bool:
        return definitions.is_importable(function)

    def globals_to_carry(self, code: CodeType) -> dict[str, Any]:
        return {}


class ReturningPickler(Pickler):
    """For the way back: what the notebook has goes by number, and what can't go is left out alone."""

    def __init__(self, namespace: dict[str, Any], refer: arrays.Refer, numbers: dict[int, int]) -> None:
        self.numbers = numbers
        self.losses: list[object] = []
        super().__init__(namespace, refer, rules.TO_NOTEBOOK)

    def persistent_id(self, value: object) -> int | None:
        return self.numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), (type, FunctionType)):
            return super().reducer_override(value)
        try:
            reduction = self.reduction(value)
            if hasattr(type(value), "__del__") and type(state := Reduction(*reduction).state) is dict:
                # Without its handle it would be of no use, and would fail again as it is collected.
                for part in filter(_is_native, state.values()):
                    self.reduction(part)
        except RecursionError:
            raise
        except Exception:
            self.losses.append(value)
            return Unreturned, (describe(value),)
        return reduction


class Comparer(ReturningPickler):
    """Its pickles are only for comparing. Whether equal texts are one object is chance, and doesn't show in them."""

    def __init__(self, namespace: dict[str, Any], refer: arrays.Refer, numbers: dict[int, int]) -> None:
        self.referred_to: list[object] = []  # by number
        self.counterparts: dict[int, int] = {}  # more numbers: of this rank's own version of what the lead made
        self._texts: dict[str, str] = {}
        super().__init__(namespace, refer, numbers)

    def _pickled(self, value: object) -> Pickled:
        self._texts.clear()
        return super()._pickled(value)

    def persistent_id(self, value: object) -> Any:
        if type(value) is str:
            return self._texts.setdefault(value, value)
        number = self.numbers.get(id(value)) or self.counterparts.get(id(value))
        # What can't change goes by value, or a digest would change when a later shipment gives it a number.
        if number is None or not (is_stateful(value) or type(value) is object):
            return None
        self.referred_to.append(value)
        return number


def _is_native(value: object) -> bool:
    return type(value).__module__ not in ("builtins", "numpy", "torch") and not has_no_native_fields(type(value))


def _import(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


LOOKUPS = (getattr, _import, running_shell, pkgutil.resolve_name)  # of objects that travel by name
