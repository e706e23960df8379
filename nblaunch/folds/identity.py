"""Digests of code and data that stay the same across kernels, cell numbers and comments."""

from __future__ import annotations

import ast
import dis
import hashlib
import os
import pickle
from collections import OrderedDict
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from nblaunch.modules import file_of, source_of
from nblaunch.shipping import arrays, patches
from nblaunch.shipping.definitions import CLASS_CACHES, cell_contents, is_importable
from nblaunch.shipping.history import parse_quietly
from nblaunch.shipping.memory import address
from nblaunch.shipping.pickler import Pickler
from nblaunch.shipping.placeholders import MEMORY
from nblaunch.shipping.settings import LoggerSetup
from nblaunch.shipping.shipment import Shipment
from nblaunch.shipping.work import Call

_ATOMS = (str, bytes, int, float, complex, bool, type(None))
# They hold line numbers, addresses and caches.
_INCIDENTAL = (*CLASS_CACHES, "__firstlineno__", "__doc__", "__dict__", "__weakref__", "__signature__", "__pydantic_")


class _Hasher:
    def __init__(self, pickler: Pickler) -> None:
        self._pickler, self._digest = pickler, hashlib.sha256()
        self._met: dict[int, int] = {}
        self._alive: list[object] = []  # so that no id is used twice

    def digest_of(self, *values: Any) -> str:
        self._feed(values)
        return self._digest.hexdigest()

    def _write(self, label: str, data: Any = b"") -> None:
        self._digest.update(f"{label}:{memoryview(data).nbytes}:".encode(errors="backslashreplace"))
        self._digest.update(data)

    def _feed(self, value: Any) -> None:
        if type(value) in _ATOMS:
            self._write(type(value).__name__, value if type(value) is bytes else ascii(value).encode())
        elif id(value) in self._met:
            self._write(f"again {self._met[id(value)]}")
        else:
            self._met[id(value)] = len(self._met)
            parts = self._parts(value)
            self._write(f"{type(value).__name__} {len(parts)}")
            for part in parts:
                self._feed(part)
            if type(value) in (tuple, frozenset) or not parts:  # whether equal ones are one object is chance
                del self._met[id(value)]
            self._alive.append((value, parts))

    def _parts(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if type(value) in (dict, OrderedDict):
            return [each for item in value.items() for each in item]
        if isinstance(value, (set, frozenset)):
            return sorted(digest(self._pickler, each) for each in value)
        if isinstance(value, (bytearray, memoryview, pickle.PickleBuffer)):
            self._write("buffer", pickle.PickleBuffer(value).raw())
            return ()
        if arrays.is_dense(value):
            return self._array_parts(value)
        if isinstance(value, (type, FunctionType, CodeType, CellType, ModuleType)):
            return _definition_parts(value)
        # A frame's own pickling, as ours seals it into bytes that vary from kernel to kernel.
        reduction: Any = value.__reduce_ex__(5) if hasattr(type(value), "iloc") else self._pickler.reduction(value)
        if isinstance(reduction, str):
            return [reduction]
        padded: list[Any] = [*reduction, None, None, None]
        make, arguments, state, items, entries = padded[:5]
        # Our own rules may be renamed, and that must not orphan what was saved.
        maker = None if str(getattr(make, "__module__", "")).startswith("nblaunch.") else make
        return [
            maker,
            [each for each in arguments if each is not MEMORY],
            state,
            list(items or ()),
            list(entries or ()),
        ]

    def _array_parts(self, array: Any) -> list[Any]:
        if isinstance(array, torch.Tensor):
            self._write("tensor", array.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy())
            return [str(array.dtype), tuple(array.shape), array.requires_grad]
        if (mapping := arrays.file_mapping(array)) is not None:  # it may be far larger than memory
            status = os.stat(mapping.filename or "")
            where = address(array) - address(mapping) + mapping.offset
            return [str(array.dtype), array.shape, array.strides, str(mapping.filename), where, status.st_mtime_ns]
        self._write("array", np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return [str(array.dtype), array.shape]


def _definition_parts(value: Any) -> list[Any]:
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CellType):
        return cell_contents(value)
    if isinstance(value, CodeType):
        return [value.co_argcount, value.co_kwonlyargcount, value.co_varnames, *_instructions(value)]
    if is_importable(value) or value.__module__ == "builtins":
        return [value.__module__, value.__qualname__]
    attributes = {name: each for name, each in vars(value).items() if not name.startswith(_INCIDENTAL)}
    if isinstance(value, type):
        return [value.__name__, value.__bases__, attributes, repr(vars(value).get("__pydantic_fields__"))]
    cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    closure = tuple(cell for name, cell in cells if name != "__classdict__")  # which has all that is incidental
    return [value.__code__, value.__defaults__, value.__kwdefaults__, closure or None, attributes]


def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    listed: list[tuple[str, Any]] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME" and instruction.argval == "__firstlineno__":
            listed.pop()
        else:
            value = instruction.argval
            listed.append(
                (
                    instruction.opname,
                    code.co_consts[instruction.arg or 0] if instruction.opname == "KW_NAMES" else value,
                )
            )
    return listed


def digest(pickler: Pickler, *values: Any) -> str:
    return _Hasher(pickler).digest_of(*values)


def digests(shipment: Shipment, ranks_per_fold: int, env: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """For each thing that the results depend on, by a name for the user; and for each fold's item."""
    pickler, work = Pickler(shipment.namespace, lambda _: None), shipment.work
    assert work.folds is not None
    code = (work.function, work.args, work.kwargs) if isinstance(work, Call) else (work.codes(), work.out)
    parts = {
        "the code": code,
        "the options": (ranks_per_fold, sorted(env.items())),
        **{f"`{name}`": value for name, value in shipment.variables.items()},
        **{label: value for label, value in shipment.extras.items() if not isinstance(value, LoggerSetup)},
        **{
            os.path.basename(file_of(module) or "") + f" ({module.__name__})": ast.dump(
                parse_quietly(source_of(module))
            )
            for module in patches.users_modules(shipment.modules)
        },
    }
    return {name: digest(pickler, value) for name, value in sorted(parts.items())}, [
        digest(pickler, item) for item in work.folds
    ]
