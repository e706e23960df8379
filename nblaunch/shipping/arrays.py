"""How arrays and tensors are pickled: a description in band, and their memory out of band."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nblaunch.shipping.memory import CPU, Extent, Incoming, address
from nblaunch.shipping.placeholders import MEMORY

Array = np.ndarray[Any, Any]
Refer = Callable[[Extent], object]


def is_dense(value: object) -> bool:
    """Whether this is an array or tensor that consists of its strided memory and nothing else."""
    if isinstance(value, torch.Tensor):
        return (
            value.layout is torch.strided
            and not (value.is_meta or value.is_quantized or value.is_nested)
            and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and not torch.nn.parameter.is_lazy(value)
        )
    return isinstance(value, np.ndarray) and type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject


def extent_of(value: torch.Tensor | Array) -> Extent:
    if isinstance(value, torch.Tensor):
        start, item = value.data_ptr(), value.element_size()
        last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        stop = start + (last + 1) * item if value.numel() else start
        return Extent(CPU if value.is_cpu else str(value.device), start, stop, value)
    start = address(value)
    if value.flags.forc or not value.size:
        return Extent(CPU, start, start + value.nbytes, value)
    reaches = [(size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True)]
    back, forward = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return Extent(CPU, start + back, start + forward + value.itemsize, value)


def reduce_array(array: Array, refer: Refer) -> Any:
    if not is_dense(array) or not array.nbytes:
        return NotImplemented
    if (mapping := file_mapping(array)) is not None:
        offset = mapping.offset + address(array) - address(mapping)
        mode = "r+" if mapping.flags.writeable else "r"
        return _map_file, (type(array), mapping.filename, mode, offset, array.shape, array.strides, array.dtype)
    extent = extent_of(array)
    lead = address(array) - extent.start
    return _build_array, (MEMORY, refer(extent), lead, array.shape, array.strides, array.dtype, array.flags.writeable)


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
    memory: Incoming, reference: object, lead: int, shape: Any, strides: Any, dtype: Any, writeable: bool
) -> Array:
    data, offset = memory.locate(reference)
    array: Array = np.ndarray(shape, dtype, data.numpy(), offset + lead, strides)
    array.flags.writeable = writeable
    return array


def reduce_tensor(tensor: torch.Tensor, refer: Refer) -> Any:
    if not is_dense(tensor):
        sparse_on_gpu = tensor.is_cuda and tensor.layout is not torch.strided
        return tensor.detach().cpu().__reduce_ex__(5) if sparse_on_gpu else NotImplemented
    data = torch.Tensor.detach(tensor if tensor.is_cpu or tensor.is_cuda else tensor.cpu())
    data = data.resolve_conj().resolve_neg()
    reference = refer(extent_of(data)) if data.numel() else None
    # A result of a computation leaves its graph behind, so backward() through it must fail, not do nothing.
    trainable = tensor.requires_grad and tensor.is_leaf
    arguments = MEMORY, reference, type(tensor), data.dtype, tuple(data.shape), data.stride(), trainable
    state = gradient(tensor), vars(tensor), _users(tensor._backward_hooks), _users(tensor._post_accumulate_grad_hooks)
    if state[0] is None and not any(state[1:]):
        return _build_tensor, arguments
    return _build_tensor, arguments, state, None, None, _fill_tensor


def _users(hooks: dict[Any, Any] | None) -> list[Any]:
    return [hook for hook in (hooks or {}).values() if not str(getattr(hook, "__module__", "")).startswith("nblaunch.")]


def gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def view_bytes(data: torch.Tensor, offset: int, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    empty = torch.empty(0, dtype=dtype, device=data.device)
    return empty.set_(data.untyped_storage(), offset // dtype.itemsize, shape, strides)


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


def _fill_tensor(tensor: torch.Tensor, state: tuple[Any, ...]) -> None:
    grad, attributes, hooks, accumulation_hooks = state
    tensor.grad = grad
    vars(tensor).update(attributes)
    for hook in hooks if tensor.requires_grad else ():
        tensor.register_hook(hook)
    for hook in accumulation_hooks if tensor.requires_grad else ():
        tensor.register_post_accumulate_grad_hook(hook)
