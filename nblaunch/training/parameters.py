"""Keep a model's parameters, and the optimizers built on them, together as the model moves."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from nblaunch.ranks import collectives, context
from nblaunch.shipping.devices import move_state_to_parameters

T = TypeVar("T")
Slot = tuple[nn.Module, str]


def parameter_slots(model: nn.Module) -> dict[Slot, nn.Parameter]:
    """Each place that holds a parameter. Tied weights are in several."""
    return {
        (module, name): parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    }


def instances_of(base: type[T]) -> list[T]:
    """Not by gc.get_objects(), whose list would hold tensors that another thread is just freeing."""
    classes = [base]
    for cls in classes:
        classes += cls.__subclasses__()
    return [each for each in gc.get_referrers(*classes) if issubclass(type(each), base)]


@contextlib.contextmanager
def keeping_optimizers(model: nn.Module) -> Iterator[None]:
    """XLA and FSDP make new Parameter objects, which would untie weights and leave optimizers training nothing."""
    before = parameter_slots(model)
    yield
    successors: dict[torch.Tensor, nn.Parameter] = {}
    for (module, name), parameter in before.items():
        if successors.setdefault(parameter, getattr(module, name)) is not getattr(module, name):
            setattr(module, name, successors[parameter])
    for optimizer in instances_of(Optimizer):
        if any(
            parameter in successors
            for group in vars(optimizer).get("param_groups", ())
            for parameter in group["params"]
        ):
            for group in optimizer.param_groups:
                group["params"][:] = [successors.get(parameter, parameter) for parameter in group["params"]]
            states = {successors.get(parameter, parameter): state for parameter, state in optimizer.state.items()}
            optimizer.state.clear()
            optimizer.state.update({parameter: _laid_out_like(parameter, state) for parameter, state in states.items()})
            move_state_to_parameters(optimizer)


def _laid_out_like(parameter: Any, state: dict[str, Any]) -> dict[str, Any]:
    for name, value in state.items() if hasattr(parameter, "device_mesh") else ():
        if type(value) is torch.Tensor and value.shape == parameter.shape:
            from torch.distributed.tensor import distribute_tensor

            state[name] = distribute_tensor(value, parameter.device_mesh, parameter.placements)
    return state


@torch.no_grad()
def start_from_rank_zero(model: nn.Module) -> None:
    tensors, device = [*model.parameters(), *model.buffers()], context.device()
    shapes = collectives.gather([tuple(tensor.shape) for tensor in tensors])
    if any(each != shapes[0] for each in shapes):
        raise ValueError("prepare() needs the same model on every rank, but their parameters differ in shape.")
    if device.type == "xla":
        values = collectives.broadcast([tensor.detach().cpu() for tensor in tensors])
        for tensor, value in zip(tensors, values, strict=True) if context.rank() else ():
            tensor.copy_(value)
        return
    for tensor in tensors:  # one at a time, since a model that is to be sharded may not fit on the device
        value = tensor.detach().to(device).contiguous()
        dist.broadcast(value.view(-1).view(torch.uint8), src=0)
        if context.rank() and value.data_ptr() != tensor.data_ptr():
            tensor.copy_(value)
