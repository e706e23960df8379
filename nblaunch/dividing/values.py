"""Take the tensors out of a call's arguments or outputs, whatever holds them, and put others in their place."""

from __future__ import annotations

import io
import pickle
from types import FunctionType
from typing import Any

import torch

from nblaunch.dividing.messages import Doubt
from nblaunch.shipping.arrays import is_dense

_MOST_BYTES = 2**20


class _Flattener(pickle.Pickler):
    def __init__(self, file: io.BytesIO, namespace: dict[str, Any]) -> None:
        super().__init__(file, 5)
        self._namespace = namespace
        self.tensors: dict[int, torch.Tensor] = {}  # by id
        self._texts: dict[str, str] = {}

    def persistent_id(self, value: object) -> Any:
        if type(value) is str:  # whether equal texts are one object must not show
            return self._texts.setdefault(value, value)
        if isinstance(value, torch.nn.Module):
            raise Doubt("a module is among its arguments or outputs")
        if isinstance(value, (type, FunctionType)) and value.__module__ == "__main__":
            name = value.__qualname__
            if isinstance(value, FunctionType) or self._namespace.get(name) is not value:
                raise Doubt(f"`{name}` is among its arguments or outputs")
            return (name,)
        if not isinstance(value, torch.Tensor):
            return None
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or not is_dense(value) or value.is_conj():
            raise Doubt(f"it takes or gives a {type(value).__name__} that isn't a plain, dense tensor")
        self.tensors.setdefault(id(value), value)
        return list(self.tensors).index(id(value))


def flatten(value: object, namespace: dict[str, Any]) -> tuple[bytes, list[torch.Tensor]]:
    flattener = _Flattener(body := io.BytesIO(), namespace)
    try:
        flattener.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise Doubt(f"its arguments or outputs can't be pickled ({error})") from None
    if body.tell() > _MOST_BYTES:
        raise Doubt("much of its arguments or outputs isn't tensors")
    return body.getvalue(), list(flattener.tensors.values())


class _Filler(pickle.Unpickler):
    tensors: list[torch.Tensor]
    namespace: dict[str, Any]

    def persistent_load(self, place: Any) -> Any:
        return place if type(place) is str else self.tensors[place] if type(place) is int else self.namespace[place[0]]


def unflatten(skeleton: bytes, tensors: list[torch.Tensor], namespace: dict[str, Any]) -> Any:
    filler = _Filler(io.BytesIO(skeleton))
    filler.tensors, filler.namespace = tensors, namespace
    return filler.load()


def classes_in(skeleton: bytes, namespace: dict[str, Any]) -> list[type]:
    """The notebook's own that it may name."""
    return [each for name, each in namespace.items() if _is_notebooks_class(each) and name.encode() in skeleton]


def _is_notebooks_class(value: Any) -> bool:
    return issubclass(type(value), type) and value.__module__ == "__main__"


def has_rows(shape: tuple[int, ...], dim: int, count: int) -> bool:
    return len(shape) > dim and shape[dim] == count


def row_count(tensors: list[torch.Tensor], dim: int) -> int:
    """By the first argument that has this dimension."""
    return next((tensor.shape[dim] for tensor in tensors if tensor.ndim > dim), 0)


def rows_of(tensors: list[torch.Tensor], dim: int, rows: range) -> list[torch.Tensor]:
    """Each is the start of a graph of its own. Arguments without rows stay whole."""
    count = row_count(tensors, dim)
    parts = (each.narrow(dim, rows.start, len(rows)) if has_rows(each.shape, dim, count) else each for each in tensors)
    return [part.detach().requires_grad_(each.requires_grad) for part, each in zip(parts, tensors, strict=True)]


def blocks(count: int, parts: int) -> list[range]:
    """Rank 0, which has other work too, gets the smallest."""
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
