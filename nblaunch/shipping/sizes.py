"""Which variables make a shipment large."""

from __future__ import annotations

import gc
import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from nblaunch import phrases
from nblaunch.shipping.arrays import extent_of, file_mapping, is_dense
from nblaunch.shipping.graph import reachable


def largest_variables(variables: Mapping[str, Any], most: int = 3) -> str:
    """`X 1.0 GiB, model 420 MiB`."""
    data = {name: value for name, value in variables.items() if not isinstance(value, (ModuleType, FunctionType))}
    sizes = sorted(((_size(value), name) for name, value in data.items()), reverse=True)[:most]
    return ", ".join(f"{name} {phrases.size(size)}" for size, name in sizes if size * 100 >= sizes[0][0])


def _size(root: object) -> int:
    total, memory = 0, {}
    for value in reachable(root).values():
        if isinstance(value, (torch.Tensor, np.ndarray)):
            if is_dense(value) and (isinstance(value, torch.Tensor) or file_mapping(value) is None):
                extent = extent_of(value)
                memory[extent.start] = extent.stop - extent.start
        else:
            texts = (member for member in gc.get_referents(value) if type(member) in (str, bytes))
            total += sum(map(len, texts)) + (sys.getsizeof(value) if type(value).__module__ == "builtins" else 64)
    return total + sum(memory.values())
