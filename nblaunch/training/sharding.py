"""Shard a model with FSDP2, or an optimizer's state with ZeroRedundancyOptimizer."""

from __future__ import annotations

import inspect
from collections import Counter
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from nblaunch.ranks import context
from nblaunch.training.parameters import parameter_slots


def shard_model(model: nn.Module) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    mesh = init_device_mesh(context.device().type, (context.world_size(),))
    uses = Counter(parameter_slots(model).values())
    for block in _blocks(model):
        # Weights tied across blocks have to be in one group, and that is the root's.
        if all(uses[parameter] == count for parameter, count in Counter(parameter_slots(block).values()).items()):
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for module in model.modules():
        if isinstance(module, FSDPModule) and dist.get_backend() == "gloo":
            module.set_force_sum_reduction_for_comms(True)  # asked for a mean, gloo in torch 2.8 gives the sum


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of layers. Only one of them at a time is whole in memory."""
    is_list = isinstance(module, (nn.ModuleList, nn.Sequential))
    blocks = []
    for child in module.children():
        if is_list and not isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            blocks += [child] if any(True for _ in child.parameters()) else []
        else:
            blocks += _blocks(child)
    return blocks


def shard_optimizer(optimizer: Any) -> Optimizer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    if isinstance(optimizer := vars(optimizer).get("sharded", optimizer), ZeroRedundancyOptimizer):
        return optimizer
    accepted = inspect.signature(type(optimizer)).parameters
    defaults = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    # The groups are the original's own dicts, so a scheduler built on it sets this one's learning rate.
    sharded: Any = ZeroRedundancyOptimizer(optimizer.param_groups, type(optimizer), **defaults)
    own = (parameter for group in sharded.optim.param_groups for parameter in group["params"])
    sharded.optim.state.update(
        {parameter: optimizer.state[parameter] for parameter in own if parameter in optimizer.state}
    )
    optimizer.state.clear()
    # The original goes on working, as another name for this one.
    sharded.plain, sharded.replaced = (
        optimizer,
        {name: each for name, each in vars(optimizer).items() if name == "step"},
    )
    vars(optimizer).update(step=_forwarding(sharded.step), state_dict=sharded.state_dict, sharded=sharded)
    sharded.register_step_post_hook(lambda *_: setattr(optimizer, "_opt_called", True))  # schedulers check it
    return sharded  # type: ignore[no-any-return]


def _forwarding(step: Any) -> Any:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return step(*args, **kwargs)

    vars(forward)["_wrapped_by_lr_sched"] = True  # or a scheduler would complain that step() was replaced
    return forward
