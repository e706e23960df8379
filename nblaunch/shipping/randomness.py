"""The state of the global random generators."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    torch: bytes
    cuda: bytes | None  # None until the generator has been used since it was seeded

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(pickle.dumps(tuple(self)))


class _Parked(NamedTuple):
    """A GPU generator's state, kept here so that the kernel needn't start CUDA to hold it."""

    state: bytes
    seeding: list[Any]


_parked: _Parked | None = None


def _pending_cuda_seeding() -> list[Any]:
    # Before CUDA starts, every seeding replaces one of these callbacks.
    return list(torch.cuda._lazy_seed_tracker.get_calls())


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def read_random_state() -> RandomState:
    cuda: bytes | None
    if torch.cuda.is_initialized():
        cuda = torch.cuda.get_rng_state().numpy().tobytes()
    else:
        cuda = _parked.state if _parked and _parked.seeding == _pending_cuda_seeding() else None
    return RandomState(random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes(), cuda)


def restore_random_state(state: RandomState) -> None:
    global _parked
    random.setstate(state.python)
    np.random.set_state(state.numpy)
    torch.set_rng_state(_as_tensor(state.torch))
    if state.cuda and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(_as_tensor(state.cuda))
    elif state.cuda:
        _parked = _Parked(state.cuda, _pending_cuda_seeding())


def start_from(state: RandomState, device: torch.device) -> None:
    """In a rank: go on from the notebook's state, on the rank's device too."""
    restore_random_state(state)
    if device.type == "cuda" and not state.cuda:
        torch.cuda.manual_seed(torch.initial_seed())
    elif device.type == "xla":
        sys.modules["torch_xla"].manual_seed(torch.initial_seed() % 2**63)
