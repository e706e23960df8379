"""Report a rank's memory while it runs, and point out a GPU that it used wrongly or not at all."""

from __future__ import annotations

import threading
import time

import psutil
import torch

from nblaunch import events
from nblaunch.ranks.context import Context

_INTERVAL_S = 1
_IDLE_WORTH_A_NOTE_S = 10


class UsageReporter:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._running = threading.Event()
        threading.Thread(target=self._report, name="nblaunch-usage", daemon=True).start()

    def start(self) -> None:
        self._started_at = time.monotonic()
        self._running.set()

    def _report(self) -> None:
        device = self._context.device
        while self._running.wait():
            time.sleep(_INTERVAL_S)
            if not self._running.is_set():
                continue
            on_device = torch.cuda.memory_reserved(device) if device.type == "cuda" else None
            waiting = self._context.waited_for_data_s / (time.monotonic() - self._started_at) or None
            self._context.link.tell(events.Usage(psutil.Process().memory_info().rss, on_device, waiting))
            if device.type == "cuda":
                self._note_other_gpus()

    def stop(self, was_needed: bool = True) -> None:
        self._running.clear()
        device = self._context.device
        if device.type != "cuda" or not was_needed:
            return
        self._note_other_gpus()
        if time.monotonic() - self._started_at > _IDLE_WORTH_A_NOTE_S and _allocated_ever(device.index) < 2**12:
            self._context.link.tell(events.Noted("A rank never used its GPU. Move the model and batches to `device`."))

    def _note_other_gpus(self) -> None:
        for index in range(torch.cuda.device_count()):
            if index != self._context.device.index and _allocated_ever(index):
                text = f'cuda:{index} is being used by a rank that has another GPU. Write `device` or "cuda" instead.'
                self._context.link.tell(events.Noted(text))


def _allocated_ever(index: int) -> int:
    return int(torch.cuda.memory_stats(index).get("allocated_bytes.all.allocated", 0))
