"""prepare() and unwrap()."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from nblaunch.ranks import context
from nblaunch.training import sharding
from nblaunch.training.loaders import prepare_loader
from nblaunch.training.normalization import share_statistics
from nblaunch.training.parameters import keeping_optimizers, start_from_rank_zero
from nblaunch.training.replica import replicate
from nblaunch.training.xla import end_steps_with_optimizers

_SHARD_MODES = (None, "fsdp", "optimizer")


def prepare(*objects: Any, shard: str | None = None, train: bool | None = None) -> Any:
    """Spread models, optimizers and loaders over the ranks, for the same training as on one device.

    `shard="fsdp"` shards the model, and `shard="optimizer"` the state of an optimizer passed with it.
    `train` says whether loaders are divided among the ranks; by default, shuffled ones are.
    One object comes back by itself, and several as a tuple.
    """
    _check(objects, shard)
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no" and context.device().type != "xla":
        context.note("mixed_precision is for Accelerate. With prepare(), use torch.autocast as in a plain cell.")
    for model in (each for each in objects if isinstance(each, nn.Module)):
        _prepare_model(model, shard)
    prepared = tuple(_prepare_other(each, shard, train) for each in objects)
    return prepared[0] if len(prepared) == 1 else prepared


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP, torch.compile and the like. prepare() adds no wrapper: it returns the model itself."""
    while True:
        if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            model = model.module
        elif "_orig_mod" in dict(model.named_children()):
            model = model.get_submodule("_orig_mod")
        else:
            return model


def _check(objects: tuple[Any, ...], shard: str | None) -> None:
    if shard not in _SHARD_MODES:
        raise ValueError(f"shard must be None, 'fsdp' or 'optimizer', not {shard!r}.")
    if shard == "optimizer" and not any(isinstance(each, Optimizer) for each in objects):
        raise ValueError("shard='optimizer' needs the optimizer: net, optimizer = prepare(model, optimizer, ...).")
    if shard and context.world_size() > 1 and context.device().type == "xla":
        raise ValueError("`shard` isn't available on TPU.")
    for each in objects:
        if not isinstance(each, (nn.Module, Optimizer, DataLoader, LRScheduler, type(None))):
            raise TypeError(f"prepare() takes models, optimizers, schedulers and loaders, not a {type(each).__name__}.")


def _prepare_model(model: nn.Module, shard: str | None) -> None:
    me = context.current()
    if (me and model in me.prepared_models) or isinstance(model, nn.parallel.DistributedDataParallel):
        return
    device, spread = context.device(), context.world_size() > 1
    if spread and any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy parameters. Call it once on a batch before prepare().")
    with keeping_optimizers(model):
        if spread:
            start_from_rank_zero(model)
            share_statistics(model)
        if spread and shard == "fsdp":
            sharding.shard_model(model)
        else:
            model.to(device)
    if spread and shard != "fsdp":
        replicate(model)
    if device.type == "xla":
        end_steps_with_optimizers()
    if me:
        me.prepared_models[model] = None


def _prepare_other(each: Any, shard: str | None, train: bool | None) -> Any:
    if isinstance(each, DataLoader):
        return prepare_loader(each, train)
    if isinstance(each, torch.optim.Optimizer) and shard == "optimizer" and context.world_size() > 1:
        return sharding.shard_optimizer(each)
    return each
