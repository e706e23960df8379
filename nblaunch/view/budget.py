"""How much may be sent to the page. Jupyter's server drops output beyond its own, higher limits."""

from __future__ import annotations

import time

_MESSAGES_PER_S = 18
_BYTES_PER_S = 180_000
_SAVED_UP_S = 0.1


class Budget:
    """Each message buys time, during which no more is drawn."""

    def __init__(self) -> None:
        self._free_at = 0.0

    @property
    def available(self) -> bool:
        return time.monotonic() >= self._free_at

    def spend(self, byte_count: int) -> None:
        cost_s = max(1 / _MESSAGES_PER_S, byte_count / _BYTES_PER_S)
        self._free_at = max(self._free_at, time.monotonic() - _SAVED_UP_S) + cost_s

    def forgive(self) -> None:
        self._free_at = 0
