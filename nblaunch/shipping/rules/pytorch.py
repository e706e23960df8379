"""Rules for torch and torch_xla."""

from __future__ import annotations

import functools
import io
from importlib import import_module
from types import FunctionType
from typing import Any

import torch

from nblaunch.shipping.definitions import is_importable
from nblaunch.shipping.memory import Incoming
from nblaunch.shipping.placeholders import MEMORY, Refusal
from nblaunch.shipping.rules.libraries import added_by_preparing
from nblaunch.shipping.rules.tables import (
    EITHER_WAY,
    TO_NOTEBOOK,
    TO_RANKS,
    by_attributes,
    kind,
    refuse,
    rule,
    same,
    set_attributes,
)

LOADER_WORKERS = "_iterator"  # where a loader keeps persistent ones


@rule(TO_RANKS, "torch.device")
def _device(device: torch.device) -> Any:
    return (_own_device, (MEMORY,)) if device.type == "cuda" else NotImplemented


def _own_device(memory: Incoming) -> torch.device:
    return memory.device


@rule(EITHER_WAY, "torch.Optimizer")
def _optimizer(optimizer: torch.optim.Optimizer) -> Any:
    # Its own pickling drops hooks, a subclass's attributes and a scheduler's wrapper around step().
    return _new_optimizer, (type(optimizer),), vars(optimizer), None, None, set_attributes


def _new_optimizer(cls: type[torch.optim.Optimizer]) -> torch.optim.Optimizer:
    optimizer = object.__new__(cls)
    torch.optim.Optimizer.__setstate__(optimizer, {"defaults": {}})  # makes the class's step() run hooks
    return optimizer


@rule(EITHER_WAY, "torch.Module")
def _parametrized_module(module: torch.nn.Module) -> Any:
    is_parametrized = torch.nn.utils.parametrize.is_parametrized(module)
    return by_attributes(module) if is_parametrized else NotImplemented


@rule(TO_NOTEBOOK, "torch.Module")
def _plain_module(module: torch.nn.Module) -> Any:
    added, reduction = added_by_preparing(vars(module)), _parametrized_module(module)
    if added and reduction is NotImplemented:
        reduction = module.__reduce_ex__(5)
    if not added or type(reduction[2]) is not dict:
        return reduction
    return *reduction[:2], {name: value for name, value in reduction[2].items() if name not in added}, *reduction[3:]


@rule(EITHER_WAY, "torch.GradScaler")
def _scaler(scaler: Any) -> Any:
    # Its own pickling fails between step() and update(), and hides the scale from a scaler that has one already.
    return (
        _new_scaler,
        (type(scaler), scaler._device, scaler.is_enabled()),
        scaler.state_dict(),
        None,
        None,
        _load_scale,
    )


def _new_scaler(cls: Any, device: str, enabled: bool) -> Any:
    scaler = object.__new__(cls)
    torch.amp.GradScaler.__init__(scaler, device, enabled=enabled)
    return scaler


def _load_scale(scaler: Any, state: dict[str, Any]) -> None:
    scaler.load_state_dict(state)


@rule(EITHER_WAY, "torch.ScriptModule", "torch.ScriptFunction")
def _scripted(scripted: Any) -> Any:
    saved = scripted.save_to_buffer()
    if not isinstance(scripted, torch.nn.Module):
        return _load_scripted, (saved, {})
    # The tensors also travel as themselves, so that an optimizer built on them still trains the module.
    tensors = {
        **dict(scripted.named_parameters(remove_duplicate=False)),
        **dict(scripted.named_buffers(remove_duplicate=False)),
    }
    return _load_scripted, (saved, tensors)


def _load_scripted(saved: bytes, tensors: dict[str, torch.Tensor]) -> Any:
    module = torch.jit.load(io.BytesIO(saved), map_location="cpu")
    for path, tensor in tensors.items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, module), name, tensor)
    return module


@rule(EITHER_WAY, "torch.OptimizeContext")
def _compiler(context: Any) -> Any:
    from torch._dynamo.eval_frame import innermost_fn

    backend = context.callback
    while inner := getattr(backend, "_torchdynamo_orig_backend", None):
        backend = inner
    return _make_compiler, (innermost_fn(backend), getattr(context, "fullgraph", False), context._dynamic)


def _make_compiler(backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    return import_module("torch._dynamo").optimize(backend, nopython=fullgraph, dynamic=dynamic)


def reduce_compiled(function: FunctionType) -> Any:
    """For a function made by torch.compile: compile the original again."""
    if function.__globals__.get("__name__") == "torch._dynamo.eval_frame" and not is_importable(function):
        closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if "self" in closure and kind(type(context := closure["self"].cell_contents)) == "torch.OptimizeContext":
            return _compile, (context, vars(function)["_torchdynamo_orig_callable"])
    return NotImplemented


def _compile(context: Any, function: Any) -> Any:
    return context(function)


@rule(EITHER_WAY, "torch.DataLoader")
def _loader_without_workers(loader: Any) -> Any:
    has_workers = vars(loader).get(LOADER_WORKERS) is not None
    return by_attributes(loader, **{LOADER_WORKERS: None}) if has_workers else NotImplemented


@rule(TO_NOTEBOOK, "torch.DistributedDataParallel")
def _replica(wrapper: Any) -> Any:
    return same, (wrapper.module,)


@rule(TO_NOTEBOOK, "torch.DistributedSampler")
def _distributed_sampler(sampler: Any) -> Any:
    size = len(sampler.dataset)
    return by_attributes(sampler, num_replicas=1, rank=0, num_samples=size, total_size=size)


refuse(
    TO_NOTEBOOK,
    "Each rank held only a part of it.",
    *("torch.DTensor", "torch.FSDPModule", "torch.FullyShardedDataParallel"),
)


@rule(TO_NOTEBOOK, "torch.ZeroRedundancyOptimizer")
def _sharded_optimizer(sharded: Any) -> Any:
    plain = vars(sharded).get("plain")
    if plain is None or "sharded" in vars(plain):
        raise Refusal
    return same, (plain,)


@rule(TO_NOTEBOOK, "nblaunch.PreparedLoader")
def _prepared_loader(loader: Any) -> Any:
    return same, (loader.plain,)


@rule(TO_RANKS, "torch_xla.MpModelWrapper", "torch_xla.MpSerialExecutor")
def _xla_serializer(holder: object) -> Any:
    return by_attributes(holder, _lock=import_module("nblaunch").lock())


@rule(TO_NOTEBOOK, "torch_xla.MpDeviceLoader")
def _device_loader(loader: Any) -> Any:
    return same, (loader._loader,)
