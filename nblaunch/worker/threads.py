"""A rank's share of the cores."""

from __future__ import annotations

import functools
import sys
from typing import Any

import threadpoolctl
import torch


@functools.lru_cache(maxsize=1)
def find_thread_pools(module_count: int) -> Any:
    """Slow, so the server does it for its ranks. The argument makes it look again after an import."""
    return threadpoolctl.ThreadpoolController()


def limit_threads(count: int) -> None:
    # The libraries read OMP_NUM_THREADS as they loaded, which in the server was before it was set.
    torch.set_num_threads(count)
    for pool in find_thread_pools(len(sys.modules)).lib_controllers:
        if pool.num_threads != count:  # being told anything makes OpenBLAS start its threads, which then spin
            pool.set_num_threads(count)
