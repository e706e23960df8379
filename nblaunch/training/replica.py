"""Average a model's gradients by the end of backward(), while it stays the same object of the same class.

DDP does the work whenever it can, overlapped with the backward pass. It misses gradients that come
through another method, from a second backward(), or for layers unfrozen later, and it runs neither on
XLA nor with reentrant checkpointing. Whatever it missed is averaged at the end.
"""

import functools
import itertools
import weakref
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.utils._pytree import tree_leaves

from nblaunch import events
from nblaunch.ranks import context
from nblaunch.training import xla
from nblaunch.training.internals import backward_pass_id

_SAME_BATCH = (
    "Every rank trained on the same first batch, so nothing is gained from having several. "
    "Pass the loader to prepare(), with train=True if it isn't shuffled."
)


class Outputs(nn.Module):
    """What DDP wraps: it has the model's parameters, and is called on the model's outputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.sparse = nn.ModuleList(each for each in model.modules() if getattr(each, "sparse", None) is True)
        # One is never used, or DDP would warn that looking for unused ones is needless.
        spare = nn.Parameter(torch.zeros(1, device=next(model.parameters()).device))
        self.dense = nn.ParameterList(
            [*(each for each in model.parameters() if each not in set(self.sparse.parameters())), spare]
        )

    def forward(self, outputs: Any) -> Any:
        return outputs


class _Replica:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._call = model, model._compiled_call_impl or model._call_impl
        self._rank, self._is_first_batch = context.current(), True
        self._passes: set[int] = set()  # at whose end we are to run
        self._has_grown: dict[torch.Tensor, bool] = {}  # each gradient, since the last average
        self._averaged: set[torch.Tensor] = set()
        self._ddp = None
        if context.device().type != "xla" and any(parameter.requires_grad for parameter in model.parameters()):
            self._ddp = nn.parallel.DistributedDataParallel(
                Outputs(model), find_unused_parameters=True, init_sync=False
            )
            self._ddp.register_comm_hook(self._averaged, _average_bucket)
        for parameter in model.parameters():
            self._watch(parameter)

    def __reduce__(self) -> Any:
        return type(None), ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self._call(*args, **kwargs)
        if not torch.is_grad_enabled():
            return outputs
        if self._is_first_batch and self._model.training:
            self._is_first_batch = False
            _report_batch(args, kwargs)
            self._ddp = None if _has_nested_backward(outputs) else self._ddp
        return self._ddp(outputs) if self._ddp else outputs

    def _watch(self, parameter: nn.Parameter) -> None:
        if parameter.is_floating_point() or parameter.is_complex():
            replica, trainable = weakref.ref(self), parameter.requires_grad

            def on_gradient(grown: torch.Tensor) -> None:
                if alive := replica():
                    alive._average_at_end_of_pass(grown)

            parameter.requires_grad_(True).register_post_accumulate_grad_hook(on_gradient)
            parameter.requires_grad_(trainable)

    def _average_at_end_of_pass(self, parameter: torch.Tensor) -> None:
        self._has_grown[parameter] = True
        if (backward := backward_pass_id()) not in self._passes:
            self._passes.add(backward)
            torch.autograd.Variable._execution_engine.queue_callback(
                functools.partial(self._average_the_rest, backward)
            )

    @torch.no_grad()
    def _average_the_rest(self, backward: int) -> None:
        self._passes.remove(backward)
        missed = [each for each in self._model.parameters() if each.requires_grad and each not in self._averaged]
        grown = [each.grad is not None and self._has_grown.get(each, True) for each in missed]
        self._averaged.clear()
        self._has_grown = dict.fromkeys(self._has_grown, False)
        if missed and missed[0].device.type == "xla":
            with context.acting_as(self._rank):  # this is a thread of autograd's
                xla.average([each.grad for each in itertools.compress(missed, grown) if each.grad is not None])
        elif missed:
            _average(missed, grown)


def _average_bucket(averaged: set[torch.Tensor], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    averaged.update(bucket.parameters())
    work = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
    averaging: torch.futures.Future[torch.Tensor] = work.get_future().then(lambda future: future.value()[0])
    return averaging


def _average(parameters: list[nn.Parameter], grown: list[bool]) -> None:
    """A parameter that has a gradient on no rank keeps None, so that optimizers still skip it."""
    has_gradient = torch.tensor(grown, dtype=torch.int32, device=parameters[0].device)
    dist.all_reduce(has_gradient)
    by_type = defaultdict(list)
    for parameter, used in zip(parameters, has_gradient.tolist(), strict=True):
        if used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if parameter.grad.is_sparse:
                dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
            else:
                by_type[parameter.grad.dtype].append(parameter.grad)
    for gradients in by_type.values():
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(dist.get_world_size())
        dist.all_reduce(flat)
        for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))


def _has_nested_backward(outputs: object) -> bool:
    """Reentrant checkpointing hides parameters from DDP, which then takes them for unused."""
    pending = [each.grad_fn for each in tree_leaves(outputs) if isinstance(each, torch.Tensor)]
    seen = set()
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)


def _report_batch(*inputs: object) -> None:
    tensors = [each for each in tree_leaves(inputs) if type(each) is torch.Tensor and each.layout is torch.strided]
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    if tensors and (me := context.current()):
        me.link.tell(events.NotedIfAllAgree(_SAME_BATCH, digest.digest()))


def replicate(model: nn.Module) -> None:
    # Module.__call__ goes to this if it is set, and copies and pickles of the model leave it out.
    model._compiled_call_impl = _Replica(model)
