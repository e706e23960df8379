"""Which objects can change in place, and so have an identity worth keeping."""

from __future__ import annotations

import datetime
import decimal
import enum
import functools
import logging
import pathlib
import re
import types
import weakref

import numpy as np
import torch

from nblaunch.modules import is_users_own
from nblaunch.shipping.definitions import is_importable, is_scope
from nblaunch.shipping.memory import Incoming
from nblaunch.shipping.placeholders import Supplied

_FIXED = (
    *(str, bytes, int, float, complex, tuple, frozenset, range, slice, memoryview, type(None), property),
    *(staticmethod, classmethod, types.CodeType, types.MethodType, types.BuiltinFunctionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MappingProxyType, types.GenericAlias),
    *(enum.Enum, re.Pattern, pathlib.PurePath, decimal.Decimal, weakref.ref, logging.Logger, logging.Handler),
    *(datetime.date, datetime.time, datetime.timedelta, np.generic, np.dtype, np.ufunc),
    *(torch.dtype, torch.device, torch.layout, Incoming, Supplied),
)
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8


class _Empty:
    pass


@functools.lru_cache(maxsize=1024)
def _is_fixed(cls: type) -> bool:
    return cls is object or issubclass(cls, _FIXED) or str(cls.__module__).startswith(("pyarrow.", "typing"))


def is_stateful(value: object) -> bool:
    """Libraries' modules, classes and functions don't count: each process has its own."""
    if _is_fixed(type(value)):  # type: ignore[arg-type]
        return False
    if not isinstance(value, (types.ModuleType, type, types.FunctionType)):
        return not is_scope(value)
    if isinstance(value, types.ModuleType):
        return is_users_own(value.__name__)
    if isinstance(value, type):
        return is_python_class(value) and (not is_importable(value) or is_users_own(value.__module__))
    return not is_importable(value)


def is_python_class(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def holds_only_attributes(cls: type) -> bool:
    """Whether an instance is its __dict__ and nothing more: no slots, and no fields of a native base."""
    return (
        bool(cls.__dictoffset__)
        and cls.__basicsize__ <= _Empty.__basicsize__
        and all(is_python_class(base) and not vars(base).get("__slots__") for base in cls.__mro__[:-1])
    )
