"""What sort of object this is: whether it can change in place, and where it keeps its state."""

from __future__ import annotations

import collections.abc
import datetime
import decimal
import enum
import functools
import logging
import pathlib
import re
import struct
import types
import weakref

import numpy as np
import torch

from nblaunch.modules import is_library, is_users_own
from nblaunch.shipping.definitions import is_importable, is_scope
from nblaunch.shipping.memory import Incoming
from nblaunch.shipping.placeholders import Supplied

_FIXED = (
    *(str, bytes, int, float, complex, tuple, frozenset, range, slice, memoryview, type(None), property),
    *(staticmethod, classmethod, types.CodeType, types.MethodType, types.BuiltinFunctionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MappingProxyType, types.GenericAlias),
    *(enum.Enum, re.Pattern, pathlib.PurePath, decimal.Decimal, weakref.ref, logging.Logger, logging.Handler),
    *(datetime.date, datetime.time, datetime.timedelta, np.generic, np.dtype, np.ufunc),
    *(torch.dtype, torch.device, torch.layout, Incoming, Supplied, *weakref.ProxyTypes),
)
_CONTAINERS = (collections.abc.Mapping, list, tuple, set, collections.deque, bytearray, np.ndarray, torch.Tensor)
_METHODS = (types.FunctionType, types.MethodDescriptorType)
DEFINITIONS = (type, types.FunctionType, types.ModuleType)
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8


class _Empty:
    pass


@functools.lru_cache(maxsize=1024)
def _is_fixed(cls: type) -> bool:
    return cls is object or issubclass(cls, _FIXED) or str(cls.__module__).startswith(("pyarrow.", "typing", "loguru."))


def is_stateful(value: object) -> bool:
    """Libraries' modules, classes and functions don't count: each process has its own."""
    if _is_fixed(type(value)):  # type: ignore[arg-type]
        return False
    if not issubclass(type(value), DEFINITIONS):
        return not is_scope(value)
    if isinstance(value, types.ModuleType):
        return is_users_own(value.__name__)
    if isinstance(value, type):
        return is_python_class(value) and (not is_importable(value) or is_users_own(value.__module__))
    return not is_importable(value)


def is_python_class(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def slot_names(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def has_no_native_fields(cls: type) -> bool:
    """Whether an instance is its __dict__ and its slots, and nothing more."""
    slots = len(slot_names(cls))
    return (
        bool(cls.__dictoffset__ or slots)
        and cls.__basicsize__ <= _Empty.__basicsize__ + slots * struct.calcsize("P")
        and all(map(is_python_class, cls.__mro__[:-1]))
    )


def holds_only_attributes(cls: type) -> bool:
    return has_no_native_fields(cls) and not slot_names(cls)


def is_frame(value: object) -> bool:
    """A pandas frame or series."""
    return any(base.__name__ == "NDFrame" and base.__module__.startswith("pandas") for base in type(value).__mro__)


def has_methods(value: object, *, from_library: bool = False) -> bool:
    """Unlike a container or a record, such an object may need its parts to agree with each other."""
    if issubclass(type(value), (*DEFINITIONS, *_CONTAINERS)) or is_frame(value):
        return False
    bases = (base for base in type(value).__mro__ if not from_library or is_library(base.__module__))
    return any(
        isinstance(member, _METHODS) and not name.startswith("__")
        for base in bases
        if base.__module__ != "argparse"
        for name, member in vars(base).items()
    )
