"""Rules for the standard library and IPython."""

from __future__ import annotations

import fcntl
import functools
import io
import logging
import os
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from nblaunch.modules import running_shell
from nblaunch.shipping.definitions import is_importable
from nblaunch.shipping.placeholders import Refusal
from nblaunch.shipping.rules.tables import CREATE_IT_THERE, EITHER_WAY, TO_RANKS, by_attributes, refuse, rule

refuse(
    EITHER_WAY,
    "To keep ranks out of each other's way, use `with nblaunch.lock():`, or create it inside the launched code.",
    *("_thread.lock", "_thread.RLock", "threading.Condition", "threading.Semaphore", "multiprocessing.SemLock"),
)
refuse(
    EITHER_WAY,
    "Return the values instead, or share them among ranks with nblaunch.gather().",
    *("queue.Queue", "_queue.SimpleQueue", "multiprocessing.Queue", "multiprocessing.SimpleQueue"),
)
refuse(
    EITHER_WAY,
    CREATE_IT_THERE,
    *("threading.Thread", "threading.Event", "subprocess.Popen", "concurrent.Executor", "multiprocessing.Pool"),
    *("multiprocessing.BaseProcess", "multiprocessing._ConnectionBase", "ipywidgets.Widget"),
    *("tempfile._TemporaryFileWrapper", "torch.SummaryWriter", "torch.ProcessGroup", "torch.DeviceMesh"),
)


@rule(EITHER_WAY, "builtins.module")
def _module(module: ModuleType) -> Any:
    return (import_module, (module.__name__,)) if sys.modules.get(module.__name__) is module else NotImplemented


@rule(EITHER_WAY, "_io._IOBase")
def _file(file: Any) -> Any:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    if file.closed:  # what `with open(...) as f` leaves behind
        return _closed_file, (str(getattr(file, "name", "")),)
    if isinstance(file, (io.BytesIO, io.StringIO)):
        return NotImplemented
    raise Refusal("Pass its path, and open it inside the launched code.")


def _closed_file(name: str) -> io.StringIO:
    file = io.StringIO()
    vars(file)["name"] = name
    file.close()
    return file


@rule(EITHER_WAY, "builtins.BaseException")
def _exception(error: BaseException) -> Any:
    # pickle calls cls(*args), which fails for an __init__ that builds its message from other parameters.
    cls = type(error)
    if isinstance(cls.__init__, FunctionType) and not isinstance(cls.__reduce__, FunctionType):
        return _rebuild_exception, (cls, error.args), vars(error)
    return NotImplemented


def _rebuild_exception(cls: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    error = cls.__new__(cls)
    error.args = arguments
    return error


@rule(EITHER_WAY, "weakref.ReferenceType", "builtins.weakref")
def _weak_reference(reference: weakref.ref[Any]) -> Any:
    target = reference()
    if type(reference) is not weakref.ref:
        return NotImplemented
    return _refer_weakly, (set() if target is None else target,)


def _refer_weakly(target: object) -> weakref.ref[Any]:
    return weakref.ref(target)


@rule(EITHER_WAY, "weakref.WeakKeyDictionary", "weakref.WeakValueDictionary")
def _weak_mapping(mapping: Any) -> Any:
    return type(mapping), (), None, None, iter(list(mapping.items()))


@rule(EITHER_WAY, "builtins.dict")
def _attribute_dict(mapping: dict[str, Any]) -> Any:
    # The idiom `self.__dict__ = self`, whose two halves pickle would part.
    if not type(mapping).__dictoffset__ or object.__getattribute__(mapping, "__dict__") is not mapping:
        return NotImplemented
    return _new_attribute_dict, (type(mapping),), None, None, iter(dict.items(mapping))


def _new_attribute_dict(cls: type[dict[str, Any]]) -> dict[str, Any]:
    mapping = dict.__new__(cls)
    object.__setattr__(mapping, "__dict__", mapping)
    return mapping


@rule(EITHER_WAY, "functools._lru_cache_wrapper")
def _cached_function(function: Any) -> Any:
    if is_importable(function):
        return NotImplemented
    attributes = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
    return _cache, (function.__wrapped__, function.cache_parameters()), attributes


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


@rule(EITHER_WAY, "functools.cached_property")
def _cached_property(descriptor: Any) -> Any:
    return type(descriptor), (descriptor.func,), {"attrname": descriptor.attrname}


@rule(EITHER_WAY, "logging.Handler")
def _handler(handler: logging.Handler) -> Any:
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    if isinstance(handler, logging.FileHandler):
        state.update(stream=None, mode="a")  # reopened at the first record, without emptying the file
        if handler.stream and not handler.stream.closed:
            append_from_now_on(handler.stream)
    return _new_handler, (type(handler),), state


def append_from_now_on(file: Any) -> None:
    """The notebook must not write over what the ranks add to its log."""
    fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)


def _new_handler(cls: type[logging.Handler]) -> logging.Handler:
    handler = object.__new__(cls)
    logging.Handler.__init__(handler)
    return handler


@rule(EITHER_WAY, "IPython.InteractiveShell")
def _shell(_: object) -> Any:
    return running_shell, ()


@rule(TO_RANKS, "tempfile.TemporaryDirectory")
def _temporary_folder(folder: object) -> Any:
    return by_attributes(folder, _finalizer=None)  # the notebook's copy owns the folder


def process_wide_objects() -> dict[int, tuple[str, str]]:
    """By id, the module and name of objects that a copy must not replace: seeding would miss the copy."""
    names = [
        ("random", "_inst"),
        ("numpy.random.mtrand", "_rand"),
        ("torch", "default_generator"),
        ("loguru", "logger"),
    ]
    found = {id(getattr(sys.modules[module], name)): (module, name) for module, name in names if module in sys.modules}
    return {**found, id(os.environ): ("os", "environ")}
