"""Batch normalization over the whole batch, of which each rank has a part."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from nblaunch.ranks import context
from nblaunch.training import xla

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, tensor: torch.Tensor) -> torch.Tensor:
        saved.rank = context.current()
        if tensor.device.type == "xla":
            return xla.sum_over_ranks(tensor)
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(saved: Any, gradient: torch.Tensor) -> Any:
        with context.acting_as(saved.rank):  # this may be a thread of autograd's
            return _sum_over_ranks(gradient)


_sum_over_ranks: Callable[[torch.Tensor], torch.Tensor] = _SumOverRanks.apply


def _batch_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    """In place of torch.nn.functional.batch_norm."""
    if not training:
        return nn.functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    others = [0, *range(2, input.dim())]
    count = _sum_over_ranks(values.new_tensor(input.numel() // input.shape[1]))
    mean = _sum_over_ranks(values.sum(others, keepdim=True)) / count
    variance = _sum_over_ranks((values - mean).square().sum(others, keepdim=True)) / count
    for running, latest in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            running.lerp_(latest.detach().flatten().to(running.dtype), momentum)
    output = (values - mean) * (variance + eps).rsqrt()
    if weight is not None:
        output = output * weight.view_as(mean)
    return (output if bias is None else output + bias.view_as(mean)).to(input.dtype)


class _OverAllRanks(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if function is nn.functional.batch_norm else function)(*args, **(kwargs or {}))


def _will_be_recomputed() -> bool:
    """Reentrant checkpointing makes its first pass without gradients."""
    return any(frame.f_code is CheckpointFunction.forward.__code__ for frame, _ in traceback.walk_stack(None))


class SharedStatistics(nn.SyncBatchNorm):
    """torch's SyncBatchNorm only runs on GPUs, and drops what a subclass adds. A copy of this is the plain layer."""

    plain: type[nn.Module]
    process_group = None

    def __reduce_ex__(self, _: Any) -> Any:
        return object.__new__, (self.plain,), vars(self)

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (self.training and (torch.is_grad_enabled() or _will_be_recomputed())):  # one rank may evaluate alone
            return self.plain.forward(self, input, *args, **kwargs)
        if self.plain in _PLAIN and input.is_cuda:
            return super().forward(input)
        with _OverAllRanks():
            return self.plain.forward(self, input, *args, **kwargs)


@functools.cache
def _shared_version(plain: Any) -> Any:
    return type(plain.__name__, (SharedStatistics, plain), {"plain": plain})


def share_statistics(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, _PLAIN) and not isinstance(module, nn.SyncBatchNorm):
            module.__class__ = _shared_version(type(module))  # type: ignore[arg-type]
