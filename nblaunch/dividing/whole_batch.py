"""Batch norm and torch's losses over the whole batch, of which each process has a part."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.nn.functional as F

from nblaunch.training.internals import is_in_backward

_LOSSES = (
    *("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
_batch_norm = F.batch_norm
Tensor = torch.Tensor


class Pooling(Protocol):
    """What stands in for the two ways in which a model may pool its rows."""

    def normalize(
        self, input: Tensor, running: tuple[Any, Any], weight: Any, bias: Any, momentum: float, eps: float
    ) -> Tensor: ...

    def total(self, losses: Tensor, count: Tensor | int | None) -> Tensor:
        """Their sum, divided by the count if there is one."""


_in_force: tuple[Pooling, int] | None = None


@contextlib.contextmanager
def pooled_by(pooling: Pooling) -> Iterator[None]:
    """Layers look torch's functions up at each call, so this serves every subclass and leaves their classes alone."""
    global _in_force
    before, _in_force = _in_force, (pooling, threading.get_ident())
    replaced = {name: each.__wrapped__ for name, each in _POOLED.items() if getattr(F, name) is each.__wrapped__}
    vars(F).update({name: _POOLED[name] for name in replaced})
    try:
        yield
    finally:
        vars(F).update(replaced)
        _in_force = before


def _pooling() -> Pooling | None:
    # A checkpoint is recomputed on autograd's own thread.
    return _in_force[0] if _in_force and (_in_force[1] == threading.get_ident() or is_in_backward()) else None


@functools.wraps(_batch_norm)
def _pooled_batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training and (pooling := _pooling()):
        return pooling.normalize(input, (running_mean, running_var), weight, bias, momentum, eps)
    return _batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _pooled_loss(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    signature = inspect.signature(plain)

    @functools.wraps(plain)
    def loss(*args: Any, **kwargs: Any) -> Tensor:
        if not (pooling := _pooling()):
            return plain(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        reduction, has_classes = given.get("reduction", "mean"), "ignore_index" in signature.parameters
        unusual = ("size_average", "reduce", *(() if has_classes or "binary" in plain.__name__ else ["weight"]))
        if reduction not in ("mean", "sum") or any(given.get(name) is not None for name in unusual):
            return plain(*args, **kwargs)
        losses, target = plain(**{**given, "reduction": "none"}), given["target"]
        count: Tensor | int = losses.numel()
        if has_classes and not target.is_floating_point():
            counts = target != given.get("ignore_index", -100)
            count = (counts if given.get("weight") is None else given["weight"][target * counts] * counts).sum()
        return pooling.total(losses, count if reduction == "mean" else None)

    return loss


_POOLED: dict[str, Any] = {
    "batch_norm": _pooled_batch_norm,
    **{name: _pooled_loss(getattr(F, name)) for name in _LOSSES},
}


class AcrossParts:
    def __init__(self, gather: Callable[[Any], Any]) -> None:
        self._gather = gather

    def gather(self, *values: Tensor) -> Tensor:
        """A row for each part, in float64."""
        own = torch.cat([each.detach().reshape(-1).double() for each in values])
        return torch.from_numpy(self._gather(own.cpu().numpy())).to(own.device)

    def normalize(
        self, input: Tensor, running: tuple[Any, Any], weight: Any, bias: Any, momentum: float, eps: float
    ) -> Tensor:
        own_count, channels = input.numel() // input.shape[1], input.shape[1]
        kind = torch.promote_types(input.dtype, torch.float32)
        with torch.no_grad():
            parts = self.gather(*_mean_and_variance(input, kind), input.new_full((1,), own_count, dtype=torch.float64))
            means, variances, counts = parts.split([channels, channels, 1], 1)
            count = counts.sum()
            mean = (means * counts).sum(0) / count
            variance = ((variances + (means - mean).square()) * counts).sum(0) / count
            for buffer, latest in zip(running, (mean, variance * count / (count - 1)), strict=True):
                if buffer is not None:
                    buffer.data.lerp_(latest.to(buffer.dtype), momentum)
        scale, shift = (None if each is None else each.to(kind) for each in (weight, bias))
        return _normalize(input, scale, shift, mean.to(kind), variance.to(kind), count, eps, self)

    def total(self, losses: Tensor, count: Tensor | int | None) -> Tensor:
        own = losses.sum(dtype=torch.float64), torch.as_tensor(0 if count is None else count, device=losses.device)
        total, whole_count = self.gather(*own).sum(0)
        joined = _total(own[0], total, self)
        return (joined if count is None else joined / whole_count).to(losses.dtype)


def _mean_and_variance(input: Tensor, kind: torch.dtype) -> tuple[Tensor, Tensor]:
    if input.is_cpu and input.dtype == kind:  # three times as quick there as torch's own
        mean = input.mean(others := [0, *range(2, input.ndim)], keepdim=True)
        return mean, (input - mean).square_().mean(others)
    spare = input.new_zeros(2, input.shape[1], dtype=kind)  # given running statistics, it computes in their type
    return torch.batch_norm_update_stats(input, spare[0], spare[1], 0.0)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, own: Tensor, total: Tensor, parts: AcrossParts) -> Tensor:
        saved.parts = parts
        return total.clone()

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        return saved.parts.gather(gradient).sum(), None, None


class _Normalize(torch.autograd.Function):
    """torch's kernels for fixed statistics, and what the statistics add to the gradient. It saves only its input."""

    @staticmethod
    def forward(
        saved: Any, input: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any
    ) -> Tensor:
        saved.count, saved.eps, saved.parts = rest
        saved.save_for_backward(input, torch.ones_like(mean) if weight is None else weight, mean, variance)
        return _batch_norm(input, mean, variance, weight, bias, False, 0.0, saved.eps)

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        input, weight, mean, variance = saved.saved_tensors
        inverse, needed = (variance + saved.eps).rsqrt(), saved.needs_input_grad
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, input, weight, mean, variance, mean, inverse, False, saved.eps, [False, True, True]
        )
        of_input = None
        if needed[0]:
            along, level = (saved.parts.gather(of_weight, of_bias).sum(0) / saved.count).to(mean.dtype).chunk(2)
            gain = weight * inverse
            of_input = _batch_norm(input, mean, variance, -gain * along, -gain * level, False, 0.0, saved.eps)
            of_input.addcmul_(gradient, gain.view(-1, *[1] * (input.ndim - 2)))
        return of_input, of_weight if needed[1] else None, of_bias if needed[2] else None, *[None] * 5


_total: Callable[..., Tensor] = _Total.apply
_normalize: Callable[..., Tensor] = _Normalize.apply
