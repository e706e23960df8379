"""Batch normalization over the whole batch, of which each rank has a part."""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from nblaunch.ranks import context
from nblaunch.training import xla

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type == "xla":
            return xla.sum_over_ranks(tensor)
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> Any:
        return _sum_over_ranks(gradient)


_sum_over_ranks: Callable[[torch.Tensor], torch.Tensor] = _SumOverRanks.apply


class SharedStatistics(nn.SyncBatchNorm):
    """torch's SyncBatchNorm only runs on GPUs. A copy or a pickle of this is the plain layer."""

    plain: type[nn.Module]
    process_group = None

    def __reduce_ex__(self, _: Any) -> Any:
        return vars(copyreg)["_reconstructor"], (self.plain, object, None), vars(self)

    def forward(self, input: torch.Tensor) -> Any:
        if not (self.training and torch.is_grad_enabled()):  # evaluation may be one rank's alone
            return self.plain.forward(self, input)
        return super().forward(input) if input.is_cuda else self._normalize(input)

    def _normalize(self, input: torch.Tensor) -> torch.Tensor:
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        others = [0, *range(2, input.dim())]
        count = _sum_over_ranks(values.new_tensor(input.numel() // input.shape[1]))
        mean = _sum_over_ranks(values.sum(others, keepdim=True)) / count
        variance = _sum_over_ranks((values - mean).square().sum(others, keepdim=True)) / count
        self._track(mean.flatten(), variance.flatten() * count / (count - 1))
        output = (values - mean) * (variance + self.eps).rsqrt()
        if self.weight is not None:
            output = output * self.weight.view_as(mean)
        return (output if self.bias is None else output + self.bias.view_as(mean)).to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            rate = 1 / self.num_batches_tracked.item() if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.to(self.running_mean.dtype), rate)
            self.running_var.lerp_(variance.to(self.running_var.dtype), rate)


@functools.cache
def _shared_version(plain: type[nn.Module]) -> type[nn.Module]:
    return type(plain.__name__, (SharedStatistics, plain), {"plain": plain})


def share_statistics(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) in _PLAIN:
            module.__class__ = _shared_version(type(module))  # type: ignore[arg-type]
        elif isinstance(module, _PLAIN) and not isinstance(module, nn.SyncBatchNorm):
            context.note(f"{type(module).__name__} layers normalize over each rank's part of a batch, not all of it.")
