"""Make kept ranks fit to go on after a cell was cut short: a new group, and replicas back in step."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nblaunch.ranks import collectives
from nblaunch.ranks.context import Context
from nblaunch.shipping.graph import reachable
from nblaunch.shipping.rules import kind
from nblaunch.training.parameters import instances_of, start_from_rank_zero
from nblaunch.training.replica import Outputs

_DDP = nn.parallel.DistributedDataParallel


def obstacle_to_recovery(context: Context) -> str:
    if context.world_size == 1:
        return ""
    if context.device.type == "xla":
        return "XLA can't repair its collectives"
    models = [*context.prepared_models, *(each for each in context.namespace.values() if isinstance(each, nn.Module))]
    if any(kind(type(parameter)) == "torch.DTensor" for model in models for parameter in model.parameters()):
        return "a sharded model can't be brought back in step"
    optimizers = (each for each in context.namespace.values() if isinstance(each, Optimizer))
    if any("sharded" in vars(each) or kind(type(each)) == "torch.ZeroRedundancyOptimizer" for each in optimizers):
        return "a sharded optimizer can't be brought back in step"
    return ""


def recover(context: Context) -> None:
    if context.default_group is None:
        return
    context.default_group.remake()
    for wrapper in instances_of(_DDP):
        wrapper._update_process_group(dist.group.WORLD)
    held = list(reachable(*(value for _, value in sorted(context.namespace.items()))).values())
    models = [
        *context.prepared_models,
        *(each for each in held if isinstance(each, _DDP) and not isinstance(each.module, Outputs)),
    ]
    parameters = {parameter for model in models for parameter in model.parameters()}
    optimizers = [each for each in held if isinstance(each, Optimizer) and _trains_any(each, parameters)]
    schedulers = [each for each in held if isinstance(each, LRScheduler) and each.optimizer in optimizers]
    if context.world_size == 1:
        return
    if len(set(collectives.gather((len(models), len(optimizers), len(schedulers))))) > 1:
        raise RuntimeError("The ranks no longer hold the same models and optimizers. Run `%distributed stop`.")
    for model in models:
        start_from_rank_zero(model)
        model.zero_grad()  # they may be half averaged
    stateful: list[Any] = [*optimizers, *schedulers]
    for each, state in zip(stateful, collectives.broadcast([each.state_dict() for each in stateful]), strict=True):
        if context.rank:
            each.load_state_dict(state)


def _trains_any(optimizer: Optimizer, parameters: set[nn.Parameter]) -> bool:
    return any(parameter in parameters for group in optimizer.param_groups for parameter in group["params"])
