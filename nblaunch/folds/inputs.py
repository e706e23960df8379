"""What the folds' results depend on, as digests that stay the same across kernels, cell numbers and comments."""

from __future__ import annotations

import ast
import dis
import hashlib
import os
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from nblaunch.modules import file_of, source_of
from nblaunch.planning.group import notebook_environment
from nblaunch.planning.options import Options
from nblaunch.shipping import arrays, patches
from nblaunch.shipping.definitions import CLASS_CACHES, cell_contents, is_importable
from nblaunch.shipping.history import parse_quietly
from nblaunch.shipping.kinds import is_frame
from nblaunch.shipping.memory import address
from nblaunch.shipping.pickler import Pickler
from nblaunch.shipping.placeholders import MEMORY
from nblaunch.shipping.registries import Registration
from nblaunch.shipping.rules import kind
from nblaunch.shipping.settings import LoggerSetup, read_numeric_settings
from nblaunch.shipping.shipment import Shipment
from nblaunch.shipping.work import Call, Fetch

# The label of an input, and the how-manieth object it is in the walk over that input.
Address = tuple[str, int]

_ATOMS = (str, bytes, int, float, complex, bool, type(None))
# They hold line numbers, addresses and caches.
_INCIDENTAL = (*CLASS_CACHES, "__firstlineno__", "__doc__", "__dict__", "__weakref__", "__signature__", "__pydantic_")


class _Hasher:
    def __init__(self, pickler: Pickler) -> None:
        self._pickler, self._digest = pickler, hashlib.sha256()
        self._met: dict[int, int] = {}
        self._alive: list[object] = []  # so that no id is used twice
        self.walked: list[object] = []  # in an order that is the same wherever the digest is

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
            self.walked += [value, *_unhashed_parts(value)]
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
        if arrays.is_dense(value) and (torch.is_tensor(value) or type(value) in (np.ndarray, np.memmap)):
            return self._array_parts(value)
        if isinstance(value, (type, FunctionType, CodeType, CellType, ModuleType)):
            return _definition_parts(value)
        # Our pickling of these has bytes or addresses that vary from kernel to kernel, or came after format 1.
        by_itself = is_frame(value) or isinstance(value, np.ndarray) or kind(type(value)) == "torch.GradScaler"
        reduction: Any = value.__reduce_ex__(5) if by_itself else self._pickler.reduction(value)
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
            self._write("tensor", arrays.flat_bytes(array))
            return [str(array.dtype), tuple(array.shape), array.requires_grad]
        if (mapping := arrays.file_mapping(array)) is not None:  # it may be far larger than memory
            status = os.stat(mapping.filename or "")
            where = address(array) - address(mapping) + mapping.offset
            return [str(array.dtype), array.shape, array.strides, str(mapping.filename), where, status.st_mtime_ns]
        self._write("array", arrays.flat_bytes(array))
        return [str(array.dtype), array.shape]


def _unhashed_parts(value: Any) -> list[object]:
    """A fold can change these too."""
    if not issubclass(type(value), np.ndarray):
        return []
    return (
        [arrays.object_base(value)]
        if value.dtype == object
        else [vars(value).get("_mask") if type(value).__dictoffset__ else None]
    )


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


class Inputs:
    def __init__(self, shipment: Shipment, ranks_per_fold: int, options: Options, folder: Path) -> None:
        work, extras = shipment.work, shipment.process.extras
        assert not isinstance(work, Fetch) and work.folds is not None
        self.namespace, self.environment = shipment.namespace, notebook_environment(options)
        self.pickler = Pickler(shipment.namespace, lambda _: None)
        self._shipped = set(map(id, shipment.objects.values()))
        self.objects: dict[Address, Any] = {}  # the shipped ones, by where another kernel will find them
        tensors = (each for each in shipment.objects.values() if issubclass(type(each), torch.Tensor))
        self.variables, self.gradients = shipment.variables, {id(arrays.gradient(each)) for each in tensors}
        parts = {
            "the code": (work.function, work.args, work.kwargs) if isinstance(work, Call) else (work.codes(), work.out),
            "the options": (ranks_per_fold, sorted((options.env or {}).items())),
            **{f"`{name}`": value for name, value in shipment.variables.items()},
        }
        sent = {label: each for label, each in extras.items() if not isinstance(each, (LoggerSetup, Registration))}
        surroundings = {
            **{
                _label(module): ast.dump(parse_quietly(source_of(module)))
                for module in patches.users_modules(shipment.modules)
            },
            **dict(_mapped_files(shipment)),
            **read_numeric_settings(),
            **{
                label: each.entries
                for label, each in extras.items()
                if isinstance(each, Registration) and "loguru" not in label
            },
            "the working folder": os.path.relpath(".", folder),
            "the setup cells": [(each.cell.codes(), each.read) for each in shipment.process.setup_cells],
        }
        self.digests = {label: self._digest(label, value) for label, value in parts.items()}
        self.digests.update(
            {label: self._digest_if_sent(label, each) for label, each in {**sent, **surroundings}.items()}
        )
        self.unknown_to_format_1 = {*surroundings, *shipment.module_data}
        self.items = [self._digest(f"item {fold}", item) for fold, item in enumerate(work.folds)]

    def _digest(self, label: str, value: Any) -> str:
        hasher = _Hasher(self.pickler)
        found = hasher.digest_of(value)
        self.objects.update({(label, at): each for at, each in enumerate(hasher.walked) if id(each) in self._shipped})
        return found

    def _digest_if_sent(self, label: str, value: Any) -> str:
        try:
            return self._digest(label, value)
        except Exception:  # it can't be pickled, so the folds go without it
            return ""


def _label(module: ModuleType) -> str:
    return os.path.basename(file_of(module) or "") + f" ({module.__name__})"


def _mapped_files(shipment: Shipment) -> Iterator[tuple[str, bytes]]:
    """A write through a mapping need not change the file's time."""
    shipped = (each for each in shipment.objects.values() if issubclass(type(each), np.ndarray))
    mappings = {id(mapping): mapping for each in shipped if (mapping := arrays.file_mapping(each)) is not None}
    for mapping in mappings.values():
        yield f"the content of {mapping.filename} from byte {mapping.offset}", arrays.extent_of(mapping).digest()
