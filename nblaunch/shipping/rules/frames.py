"""The rule for pandas."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle

from nblaunch.shipping.definitions import is_importable
from nblaunch.shipping.rules.tables import EITHER_WAY, kind, rule


@rule(EITHER_WAY, "pandas.NDFrame")
def _frame(frame: object) -> Any:
    # Sealed in a pickle of its own. Frames share blocks lazily, so a write to a block must never travel alone.
    body, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _SealingPickler(body, buffers.append)
    pickler.dump(frame)
    return _unseal, (body.getvalue(), buffers, pickler.outside)


class _SealingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves the notebook's own functions and classes to the pickler around it."""

    def __init__(self, file: io.BytesIO, add_buffer: Callable[[pickle.PickleBuffer], None]) -> None:
        super().__init__(file, 5, add_buffer)
        self.outside: list[object] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)) and not is_importable(value):
            self.outside.append(value)
            return _outside, (len(self.outside) - 1,)
        if kind(type(value)).startswith("pandas.") and type(value).__dictoffset__ and "_cache" in vars(value):
            return _without_cache(*value.__reduce_ex__(5))  # or merely reading a frame would look like a change
        return NotImplemented


def _without_cache(make: Any, arguments: Any, state: Any = None, *rest: Any) -> Any:
    """The attributes are the state, or its last part. Without any, pandas leaves them out."""
    *fields, attributes = state if type(state) is tuple else [state]
    if type(attributes) is not dict:
        return make, arguments, state, *rest
    kept = {name: each for name, each in attributes.items() if name != "_cache"}
    return make, arguments, (*fields, *filter(None, [kept])) if fields else kept or None, *rest


def _outside(index: int) -> Any:
    raise NotImplementedError("_unseal supplies this")


def _unseal(body: bytes, buffers: list[Any], outside: list[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return outside.__getitem__ if (module, name) == (__name__, "_outside") else super().find_class(module, name)

    return Unpickler(io.BytesIO(body), buffers=buffers).load()
