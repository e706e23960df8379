"""Whether dividing a call would save time. It goes by shapes and hardware, never a clock, so that runs repeat."""

from __future__ import annotations

from typing import NamedTuple

import torch

from nblaunch.dividing.check import Verdict


class _Speeds(NamedTuple):
    flops: float
    memory_bytes: float
    wire_bytes: float
    operation_s: float  # what the host takes for each, however small
    message_s: float


# Roughly one core with gloo, and a mid-range GPU on PCIe.
_SPEEDS = {"cpu": _Speeds(5e10, 3e9, 1.5e9, 5e-6, 2e-4), "cuda": _Speeds(1e13, 2e11, 6e9, 1e-5, 2e-4)}
_MESSAGES_PER_CALL = 8
_PICKLING_S_PER_TENSOR = 3e-5
# Not even a convolution uses a weight more often than there are elements in its arguments.
_SURELY_TOO_FEW_FLOPS = 1e8


def is_surely_too_small(weight_count: int, elements: int) -> bool:
    return 2 * elements * weight_count < _SURELY_TOO_FEW_FLOPS


def gains(
    verdict: Verdict, weights: list[torch.Tensor], elements: int, parts: int, device: torch.device, threads: int
) -> bool:
    """`elements` is the size of the call's arguments, and `parts` how many can really run at once."""
    speeds, scale, trains = _SPEEDS[device.type], elements / verdict.elements, torch.is_grad_enabled()
    passes, threads = 3 if trains else 1, threads if device.type == "cpu" else 1
    work_s = passes * scale * (verdict.flops / speeds.flops + verdict.byte_count / speeds.memory_bytes) / threads
    host_s = passes * verdict.operations * speeds.operation_s
    moved: float = 2 * trains * sum(each.nbytes for each in weights if each.requires_grad)
    moved += (1 + trains) * (4 * elements + scale * verdict.output_bytes) * (1 - 1 / parts)
    cost_s = moved / speeds.wire_bytes + (1 + trains) * (_MESSAGES_PER_CALL + verdict.poolings) * speeds.message_s
    cost_s += sum(_PICKLING_S_PER_TENSOR + each.nbytes / (3 * speeds.memory_bytes) for each in weights)
    return max(work_s / parts, host_s) + cost_s < 0.9 * max(work_s, host_s)
