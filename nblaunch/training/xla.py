"""What training needs of torch_xla."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from nblaunch.ranks import collectives, context


def average(gradients: list[torch.Tensor]) -> None:
    import torch_xla.core.xla_model as xm

    if _collectives_hang():
        flat = sum_over_ranks(torch.cat([each.flatten() for each in gradients])) / context.world_size()
        for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))
    else:
        xm.all_reduce(xm.REDUCE_SUM, gradients, scale=1 / context.world_size())


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    import torch_xla.core.xla_model as xm

    total: torch.Tensor
    if _collectives_hang():
        total = collectives.all_reduce(tensor.cpu()).to(tensor.device)
    else:
        total = xm.all_reduce(xm.REDUCE_SUM, tensor)
    return total


def _collectives_hang() -> bool:
    """XLA's do on its CPU runtime, where people try their code before they have a TPU."""
    import torch_xla.runtime as xr

    return bool(xr.device_type() == "CPU")


@functools.cache
def end_steps_with_optimizers() -> None:
    """Otherwise the graph would grow with every step, and never run."""
    import torch_xla

    register_optimizer_step_post_hook(lambda *_: torch_xla.sync())


def feed(batches: Iterable[Any], device: torch.device) -> Iterable[Any]:
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    loader: Iterable[Any] = MpDeviceLoader(batches, device)
    return loader


def reseed(rank: int) -> None:
    import torch_xla.core.xla_model as xm

    xm.set_rng_state(hash((xm.get_rng_state(), rank)) % 2**62)
