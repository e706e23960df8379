"""New tensors reach the notebook on the CPU. Those that belong to a model on a GPU are moved to it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

Homes = list[tuple[torch.nn.Module, torch.device]]


def gpu_homes(objects: Iterable[Any]) -> Homes:
    """The modules that are wholly on one GPU."""
    modules = (
        [each for each in objects if issubclass(type(each), torch.nn.Module)] if torch.cuda.is_initialized() else []
    )
    devices = [{tensor.device for tensor in (*module.parameters(), *module.buffers())} for module in modules]
    homes = [(module, next(iter(found))) for module, found in zip(modules, devices, strict=True) if len(found) == 1]
    return [(module, device) for module, device in homes if device.type == "cuda"]


def send_home(homes: Homes, objects: Iterable[Any]) -> None:
    for module, device in homes:
        module.to(device)
    for each in objects if torch.cuda.is_initialized() else ():
        if issubclass(type(each), torch.optim.Optimizer):
            move_state_to_parameters(each)


def move_state_to_parameters(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        step_follows = group.get("capturable") or group.get("fused")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if isinstance(value, torch.Tensor) and (name != "step" or step_follows):
                    state[name] = value.to(parameter.device)
