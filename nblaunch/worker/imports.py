"""Let a rank, and the processes that it starts, find the code that the notebook has."""

from __future__ import annotations

import multiprocessing.process
import multiprocessing.reduction
import operator
import os
import pickle
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from typing import Any

import cloudpickle

from nblaunch.ranks import context
from nblaunch.shipping.placeholders import Step


class _LoadedModules:
    """Finds the user's modules where the notebook did, which may be off the path, as with torch.hub and %%cython."""

    def __init__(self) -> None:
        self.files: dict[str, str | None] = {}

    def find_spec(self, name: str, path: Sequence[str] | None = None, *_: object) -> ModuleSpec | None:
        if file := self.files.get(name):
            return spec_from_file_location(name, file) if os.path.isfile(file) else None
        is_parent = any(child.startswith(f"{name}.") for child in self.files)  # a folder without __init__.py
        return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True) if is_parent else None


_loaded = _LoadedModules()
_plain_dump = multiprocessing.reduction.dump


def find_off_the_path(files: dict[str, str | None]) -> None:
    _loaded.files.update(files)
    if files and _loaded not in sys.meta_path:
        sys.meta_path.insert(0, _loaded)


class _ChildPickler(multiprocessing.reduction.ForkingPickler):
    """It keeps torch's ways of sharing tensors, and adds cloudpickle's for what can't be imported."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._by_value = cloudpickle.Pickler(file)
        self.dispatch_table = {**self._by_value.dispatch_table, **self.dispatch_table}

    def reducer_override(self, value: Any) -> Any:
        reduction = self._by_value.reducer_override(value)
        is_bound = reduction is not NotImplemented and _namespace().get(value.__qualname__) is value
        if is_bound:  # what the child sends back refers to it by name
            make, arguments, *rest = reduction
            return _define, (value.__qualname__, make, arguments), *rest
        return reduction


def _namespace() -> dict[str, Any]:
    return me.namespace if (me := context.current()) else {}


def _define(name: str, make: Any, arguments: tuple[Any, ...]) -> Any:
    return vars(sys.modules["__main__"]).setdefault(name, make(*arguments))


def _dump(obj: object, file: Any, protocol: int | None = None) -> None:
    if hasattr(sys.modules["__main__"], "__file__"):  # the child imports the script, as it would without us
        return _plain_dump(obj, file, protocol)
    finder = Step(lambda: (find_off_the_path, (_loaded.files,)))
    is_process = isinstance(obj, multiprocessing.process.BaseProcess)  # its import path has been set by then
    return _ChildPickler(file).dump(Step(lambda: (operator.getitem, ((finder, obj), 1))) if is_process else obj)


def send_definitions_to_children() -> None:
    """Under `spawn` and `forkserver`, a loader's workers would look for the notebook's classes in an empty module."""
    multiprocessing.reduction.dump = _dump
