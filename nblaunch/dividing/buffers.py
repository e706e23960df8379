"""Memory for joined outputs. On a CPU, the first write to a large new tensor costs several times the copy itself."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

from nblaunch.shipping.arrays import view_bytes

_WORTH_REUSING_BYTES = 2**20
_free: deque[np.ndarray[Any, Any]] = deque(maxlen=64)


def empty_like(own: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    size = math.prod(shape) * own.element_size()
    if not own.is_cpu or size < _WORTH_REUSING_BYTES:
        return own.new_empty(shape)
    spare = [_free.pop() for _ in range(len(_free))]
    buffer = next((each for each in spare if size <= len(each) <= 2 * size), None)
    if buffer is None:  # the shapes have changed, so the rest are let go too
        buffer, spare = torch.empty(size, dtype=torch.uint8, device="cpu").numpy(), []
    _free.extend(each for each in spare if each is not buffer)
    weakref.finalize(lent := buffer[:size], _free.append, buffer).atexit = False
    strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
    return view_bytes(torch.from_numpy(lent), 0, own.dtype, shape, strides)
