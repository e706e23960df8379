"""How arrays and tensors are pickled: a description in band, and their memory out of band."""

from __future__ import annotations

import mmap
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from nblaunch.shipping.definitions import is_launchers
from nblaunch.shipping.memory import CPU, Extent, ExtentIndex, Incoming, address, address_range, bytes_of
from nblaunch.shipping.placeholders import MEMORY

Array = np.ndarray[Any, Any]
Refer = Callable[[Extent], object]

MOST_UNREAD_BYTES = 256 * 2**20
# By name, since importing numpy.ma takes a while.
_DENSE_CLASSES = ("ndarray", "memmap", "MaskedArray", "matrix", "recarray")


def is_dense(value: Any) -> bool:
    """Whether this is an array or tensor that consists of its strided memory and nothing else."""
    if issubclass(type(value), torch.Tensor):
        return (
            value.layout is torch.strided
            and not (value.is_meta or value.is_quantized or value.is_nested)
            and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and not torch.nn.parameter.is_lazy(value)
        )
    cls = type(value)
    is_numpys = cls is np.ndarray or (cls.__name__ in _DENSE_CLASSES and cls.__module__.startswith("numpy"))
    return is_numpys and isinstance(value, np.ndarray) and not value.dtype.hasobject


def is_in_memory(value: Any) -> bool:
    """Whether it is dense, and has elements at addresses that can be read."""
    if not is_dense(value):
        return False
    return bool(value.numel() and (value.is_cpu or value.is_cuda) if isinstance(value, torch.Tensor) else value.nbytes)


def is_contiguous(value: Any) -> bool:
    return bool(value.flags.forc if isinstance(value, np.ndarray) else value.is_contiguous())


def flat_bytes(value: Any) -> Array:
    """Of the elements, in row order."""
    if isinstance(value, np.ndarray):
        return np.ascontiguousarray(value.view(np.ndarray)).reshape(-1).view(np.uint8)
    data = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat: Array = data.as_strided((data.numel(),), (1,)).view(torch.uint8).numpy()  # a lone element has any stride
    return flat


def alias(value: Any) -> Any:
    """A plain array or tensor on the same memory."""
    return (
        value.view(np.ndarray)
        if isinstance(value, np.ndarray)
        else torch.Tensor.detach(value).as_subclass(torch.Tensor)
    )


def larger_allocation(value: Any, arrays: ExtentIndex[Array] | None = None) -> Any:
    """What `value` is a view of, if that is larger, but not by too much to send along."""
    if not is_in_memory(value) or (isinstance(value, np.ndarray) and file_mapping(value) is not None):
        return None
    whole = _allocation_of(value)
    if not is_in_memory(whole):
        return None
    if arrays and isinstance(whole, torch.Tensor):  # torch.from_numpy() hides the array that its memory is a part of
        around = (each for extent, each in arrays.overlapping(extent_of(whole)) if extent_of(whole).lies_within(extent))
        whole = next((each for each in around if each.nbytes > whole.nbytes), whole)
    (_, start, stop, _), (_, first, last, _) = extent_of(value), extent_of(whole)
    is_larger = last - first > min(stop - start, value.nbytes)  # if only by the gaps between the view's elements
    return whole if is_larger and (last - first) - (stop - start) <= MOST_UNREAD_BYTES else None


def allocations_among(values: Iterable[Any]) -> ExtentIndex[Array]:
    wholes = (_allocation_of(each) for each in values if type(each) is np.ndarray and is_in_memory(each))
    return ExtentIndex((extent_of(each), each) for each in wholes if type(each) is np.ndarray and is_in_memory(each))


def _allocation_of(value: Any) -> Any:
    """The array or tensor that covers all the memory of which `value` may be a view."""
    while isinstance(value, np.ndarray) and isinstance(base := _base_of(value), (np.ndarray, torch.Tensor)):
        value = base
    if isinstance(value, np.ndarray):
        return value
    return torch.empty(0, dtype=value.dtype, device=value.device).set_(value.untyped_storage())


def _base_of(array: Array) -> object:
    base = array.base
    return base if isinstance(base, np.ndarray) else getattr(base, "base", base)  # as_strided() puts an object between


def object_base(array: Array) -> Array:
    """For an array of objects: the array that holds them, if this is a view."""
    base = _allocation_of(array)
    return base if type(base) is np.ndarray and base.dtype == object and base.flags.forc and array.size else array


def extent_of(value: torch.Tensor | Array) -> Extent:
    if isinstance(value, torch.Tensor):
        start, item = value.data_ptr(), value.element_size()
        last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        stop = start + (last + 1) * item if value.numel() else start
        return Extent(CPU if value.is_cpu else str(value.device), start, stop, value)
    return Extent(CPU, *address_range(value), value)


def reduce_array(array: Array, refer: Refer) -> Any:
    if type(array) is np.ndarray and array.dtype == object:
        return _reduce_objects(array)
    if not is_dense(array) or not array.nbytes:
        return NotImplemented
    if type(array) in (np.ndarray, np.memmap) and (mapping := file_mapping(array)) is not None:
        offset = mapping.offset + address(array) - address(mapping)
        mode = "r+" if mapping.flags.writeable else "r"
        return _map_file, (type(array), mapping.filename, mode, offset, array.shape, array.strides, array.dtype)
    extent = extent_of(array)
    lead = address(array) - extent.start
    arguments = MEMORY, refer(extent), lead, array.shape, array.strides, array.dtype, array.flags.writeable
    if type(array) in (np.ndarray, np.memmap):
        return _build_array, arguments
    return _build_array, (*arguments, type(array)), vars(array), None, None, _fill_array


def _reduce_objects(array: Array) -> Any:
    if (base := object_base(array)) is not array:
        return _view_objects, (base, (address(array) - address(base)) // array.itemsize, array.shape, array.strides)
    # numpy's own way fills it by replacing its memory, and one of the objects may hold a view of that.
    order = "F" if array.flags.f_contiguous else "C"
    return np.empty, (array.shape, object, order), [array.ravel().tolist()], None, None, _fill_objects


def _fill_objects(array: Array, state: list[list[Any]]) -> None:
    array[...] = np.fromiter(state[0], object, array.size).reshape(array.shape)


def _view_objects(base: Array, first: int, shape: Any, strides: Any) -> Array:
    return np.lib.stride_tricks.as_strided(base.ravel("K")[first:], shape, strides)


def file_mapping(array: Array) -> np.memmap[Any, Any] | None:
    """The memory map behind `array`, if opening its file again gives the same data."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c":
        return array if array.filename and os.path.exists(array.filename) else None
    return None


def _map_file(cls: type[Array], path: str, mode: Any, offset: int, shape: Any, strides: Any, dtype: Any) -> Array:
    whole = np.memmap(path, np.uint8, mode)
    array = np.ndarray.__new__(cls, shape, dtype, whole, offset, strides)
    if isinstance(array, np.memmap):
        array.__array_finalize__(whole)
    return array


def _build_array(
    memory: Incoming,
    reference: object,
    lead: int,
    shape: Any,
    strides: Any,
    dtype: Any,
    writeable: bool,
    cls: type[Array] = np.ndarray,
) -> Array:
    data, offset = memory.locate(reference)
    array: Array = np.ndarray.__new__(cls, shape, dtype, data.cpu().numpy(), offset + lead, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def _fill_array(array: Array, attributes: dict[str, Any]) -> None:
    vars(array).update(attributes)


def reduce_tensor(tensor: torch.Tensor, refer: Refer) -> Any:
    if not is_dense(tensor):
        sparse_on_gpu = tensor.is_cuda and tensor.layout is not torch.strided
        return tensor.detach().cpu().__reduce_ex__(5) if sparse_on_gpu else NotImplemented
    data = torch.Tensor.detach(tensor if tensor.is_cpu or tensor.is_cuda else tensor.cpu())
    data = data.resolve_conj().resolve_neg()
    reference = refer(extent_of(data)) if data.numel() else None
    fields = autograd_fields(tensor)
    trainable = fields.pop("requires_grad")
    arguments = MEMORY, reference, type(tensor), data.dtype, tuple(data.shape), data.stride(), trainable
    fields = {name: value for name, value in fields.items() if value is not None}
    if not fields and not vars(tensor):
        return _build_tensor, arguments
    return _build_tensor, arguments, (fields, vars(tensor)), None, None, _fill_tensor


def autograd_fields(tensor: torch.Tensor) -> dict[str, Any]:
    """A result of a computation leaves its graph behind, so backward() through it must fail, not do nothing."""
    is_leaf = tensor.is_leaf
    return {
        "requires_grad": is_leaf and tensor.requires_grad,
        "grad": gradient(tensor),
        "_backward_hooks": _users(tensor._backward_hooks) if is_leaf else None,
        "_post_accumulate_grad_hooks": _users(tensor._post_accumulate_grad_hooks) if is_leaf else None,
    }


def _users(hooks: dict[Any, Any] | None) -> dict[Any, Any] | None:
    """The table itself where that will do, since a hook's handle refers to it."""
    if not hooks or not any(map(is_launchers, hooks.values())):
        return hooks
    return OrderedDict((key, hook) for key, hook in hooks.items() if not is_launchers(hook)) or None


def has_backward_hooks(value: torch.Tensor | torch.nn.Module) -> bool:
    return bool(value._backward_hooks or getattr(value, "_backward_pre_hooks", None))


def gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def view_bytes(data: torch.Tensor, offset: int, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    empty = torch.empty(0, dtype=dtype, device=data.device)
    return empty.set_(data.untyped_storage(), offset // dtype.itemsize, shape, strides)


def view_like(view: Any, other: Any, offset: int) -> Any:
    """An array or tensor laid out as `view` is, on the memory of `other` from this many bytes on."""
    data, start = bytes_of(other)
    if isinstance(view, torch.Tensor):
        return view_bytes(data, start + offset, view.dtype, view.shape, view.stride())
    lead = address(view) - extent_of(view).start
    return np.ndarray(view.shape, view.dtype, data.numpy(), start + offset + lead, view.strides)


def _build_tensor(
    memory: Incoming,
    reference: object,
    cls: type[torch.Tensor],
    dtype: torch.dtype,
    shape: Any,
    strides: Any,
    trainable: bool,
) -> torch.Tensor:
    if reference is None:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        tensor = view_bytes(*memory.locate(reference), dtype, shape, strides)
    return (tensor if cls is torch.Tensor else tensor.as_subclass(cls)).requires_grad_(trainable)


def _fill_tensor(tensor: torch.Tensor, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    fields, attributes = state
    vars(tensor).update(attributes)
    for name, value in fields.items():
        setattr(tensor, name, value)
