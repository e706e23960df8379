"""One process's rows of a divided call. Rank 0 and the helpers run theirs alike."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from nblaunch.dividing.check import Subject
from nblaunch.dividing.values import flatten, unflatten
from nblaunch.dividing.whole_batch import AcrossParts, pooled_by

Tensor = torch.Tensor


class Abandoned(BaseException):
    """Another part has failed. The model's own `except Exception` must not catch this."""


class Part:
    def __init__(
        self, subject: Subject, inputs: list[Tensor], seed: int | None, pools: bool, gather: Callable[[Any], Any]
    ) -> None:
        """Runs the forward pass. With a seed it draws from that, and leaves the random state alone."""
        self._pooling, self._inputs = AcrossParts(gather), inputs
        self._weights = {key: each for key, each in subject.tensors.items() if each.requires_grad}
        args, kwargs = unflatten(subject.arguments, inputs, subject.namespace)
        devices = {each.device for each in (*inputs, *subject.tensors.values()) if each.is_cuda}
        # Compiled code would have torch's own batch norm and losses built in.
        eagerly = torch.compiler.set_stance("force_eager") if pools else contextlib.nullcontext()
        with (
            eagerly,
            pooled_by(self._pooling),
            contextlib.nullcontext() if seed is None else torch.random.fork_rng(devices),
        ):
            if seed is not None:
                for generator in (
                    torch.default_generator,
                    *(torch.cuda.default_generators[each.index] for each in devices),
                ):
                    generator.manual_seed(seed)
            self.skeleton, self.outputs = flatten(subject.model(*args, **kwargs), subject.namespace)

    def backward(self, pulls: dict[int, Tensor], keeps_graph: bool) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """From the gradients of outputs, those of the inputs by position, and of the weights by key."""
        inputs = {at: each for at, each in enumerate(self._inputs) if each.requires_grad}
        leaves, outputs = [*inputs.values(), *self._weights.values()], [self.outputs[at] for at in pulls]
        with pooled_by(self._pooling):
            found = torch.autograd.grad(outputs, leaves, list(pulls.values()), keeps_graph, allow_unused=True)
        of_inputs, of_weights = zip(inputs, found, strict=False), zip(self._weights, found[len(inputs) :], strict=True)
        return {at: each for at, each in of_inputs if each is not None}, _own_copies(
            dict(of_weights), list(pulls.values()), found
        )


def _own_copies(gradients: dict[int, Any], pulls: list[Tensor], found: tuple[Any, ...]) -> dict[int, Tensor]:
    """They are summed in place, but autograd may give one tensor twice, an expanded one, or the very one it got."""
    holders = Counter(each.untyped_storage().data_ptr() for each in (*pulls, *found) if each is not None)
    return {
        key: each
        if holders[each.untyped_storage().data_ptr()] == 1 and 0 not in each.stride()
        else each.clone(memory_format=torch.contiguous_format)
        for key, each in gradients.items()
        if each is not None
    }
