"""Where functions and classes need more than cloudpickle gives them.

cloudpickle gives each function a private copy of its globals and closure, drops its file name, and
loads a class by writing over any earlier copy. Here they keep sharing what they shared.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import marshal
import operator
import sys
from types import CellType, CodeType, FunctionType
from typing import Any

from nblaunch.shipping.placeholders import NAMESPACE

CLASS_CACHES = ("__slotnames__", "__annotations_cache__", "_abc_impl")  # which Python adds to a class by itself
_FUNCTION_FIELDS = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


def is_importable(definition: Any) -> bool:
    """Whether another process finds this function or class by its name."""
    module = getattr(definition, "__module__", None)
    if module == "__main__" or module not in sys.modules:
        return False
    try:
        return functools.reduce(getattr, definition.__qualname__.split("."), sys.modules[module]) is definition
    except AttributeError:
        return False


def is_launchers(value: object) -> bool:
    """Whether this is a hook that `prepare` put on one of the user's objects."""
    return type(value) is FunctionType and str(value.__module__).startswith("nblaunch.") and not is_importable(value)


def is_scope(value: object) -> bool:
    """Whether this is the dict of a module's globals."""
    return type(value) is dict and "__builtins__" in value and "__name__" in value


def reduce_function(function: FunctionType, scope: object, carried: dict[str, Any]) -> Any:
    """`scope` unpickles as the function's globals, and `carried` is added to them."""
    fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
    try:
        fields["__annotations__"] = function.__annotations__
    except Exception:  # since Python 3.14 they are lazy, and may name what isn't defined
        fields["__annotate__"] = getattr(function, "__annotate__")  # noqa: B009
    arguments = function.__code__, scope, function.__name__, function.__closure__
    return _make_function, arguments, (carried, fields, vars(function)), None, None, _fill_function


def _make_function(code: CodeType, scope: dict[str, Any], name: str, closure: Any) -> FunctionType:
    scope.setdefault("__builtins__", builtins)
    return FunctionType(code, scope, name, None, closure)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], ...]) -> None:
    carried, fields, attributes = state
    function.__globals__.update(carried)
    for name, value in fields.items():
        setattr(function, name, value)
    vars(function).update(attributes)


def reduce_code(code: CodeType) -> Any:
    return marshal.loads, (marshal.dumps(code),)


def cell_contents(cell: CellType) -> list[Any]:
    with contextlib.suppress(ValueError):
        return [cell.cell_contents]
    return []


def fill_cell(cell: CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]


def _make_cell() -> CellType:
    return CellType()


def reduce_cell(cell: CellType) -> Any:
    return _make_cell, (), cell_contents(cell), None, None, fill_cell


def amend_class(cls: type, reduction: Any) -> Any:
    """Make cloudpickle's reduction of a class build a new one, with the original's slots and name."""
    if reduction is NotImplemented or len(reduction) < 3:
        return reduction
    make, (*arguments, _tracking_id, extra), *rest = reduction
    rest[0][0].pop("__slotnames__", None)  # pickling an instance adds it, which must not look like a change
    if isinstance(arguments[0], type):  # the metaclass; an enum's arguments start otherwise
        slots = {"__slots__": vars(cls)["__slots__"]} if vars(cls).get("__slots__") else {}
        arguments[-1] = {**arguments[-1], **slots, "__qualname__": cls.__qualname__}
    return make, (*arguments, None, extra), *rest


def reuse_class(reduction: Any, name: str) -> Any:
    """Make the reduction of a class fill the one that the reader's namespace has under this name."""
    return operator.getitem, (NAMESPACE, name), *reduction[2:]
