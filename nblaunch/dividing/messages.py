"""What rank 0 and its helpers say to each other. Large tensors follow through the process group."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from nblaunch.events import Parcel


class Doubt(Exception):
    """Dividing this call may not give the whole batch's result. The message completes "because ..."."""

    def __init__(self, reason: str, spoiled: frozenset[int] = frozenset()) -> None:
        super().__init__(reason)
        self.spoiled = spoiled  # the keys of the model's tensors that a check wrote to


class Form(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool
    requires_grad: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> Form:
        return Form(tuple(tensor.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad)

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu" if self.is_cpu else device)


class Conditions(NamedTuple):
    """The settings of torch under which a call is made."""

    has_gradients: bool
    is_inference: bool
    autocast: torch.dtype | None
    default_dtype: torch.dtype

    @staticmethod
    def now(device: torch.device) -> Conditions:
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        return Conditions(
            torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, torch.get_default_dtype()
        )

    @contextlib.contextmanager
    def in_force(self, device: torch.device) -> Iterator[None]:
        usual = torch.get_default_dtype()
        torch.set_default_dtype(self.default_dtype)
        try:
            with (
                torch.inference_mode(self.is_inference),
                torch.set_grad_enabled(self.has_gradients),
                torch.autocast(device.type, self.autocast, enabled=self.autocast is not None),
            ):
                yield
        finally:
            torch.set_default_dtype(usual)


class Request(NamedTuple):
    """A call of a model."""

    model: bytes  # its digest
    arguments: bytes  # pickled without their tensors
    forms: list[Form]
    conditions: Conditions


# From rank 0


class Update(NamedTuple):
    dropped: list[int]  # the keys of tensors that are gone; every replica goes with them
    changed: dict[int, Form]  # their values follow
    models: dict[bytes, Parcel]
    settings: dict[int, Any]


class Check(NamedTuple):
    request: Request
    at_full_size: bool


class Forward(NamedTuple):
    call: int
    request: Request
    seed: int | None
    pools: bool  # it has batch norm or a loss
    finished: list[int]  # earlier calls, whose graphs can go


class Backward(NamedTuple):
    call: int
    gradients: dict[int, Form | None]  # by output; None where all parts share it, and rank 0's gradient counts
    keeps_graph: bool


class Deliver(NamedTuple):
    """Send the outputs, or the inputs' gradients, that the last answer listed."""


class Reduce(NamedTuple):
    """Add the last gradients of these tensors to rank 0's."""

    keys: list[int]


class Abandon(NamedTuple):
    """Another part has failed."""


# From either


class Share(NamedTuple):
    """A few numbers of one part, or in the answer those of all parts."""

    values: Any


# From a helper


class Done(NamedTuple):
    forms: dict[int, Form]  # of the outputs or the inputs' gradients, by position
    outputs: bytes = b""
    keys: frozenset[int] = frozenset()  # of the model's tensors that got a gradient


class Failed(NamedTuple):
    reason: str
    spoiled: frozenset[int] = frozenset()  # the keys of tensors that it wrote to
