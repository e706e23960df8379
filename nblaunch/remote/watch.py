"""Machines that were started separately watch each other, through the store that they met on."""

from __future__ import annotations

import threading
import time

import torch.distributed as dist

from nblaunch.remote.tunnel import link_timeout_s
from nblaunch.run import diagnosis
from nblaunch.run.session import Shared
from nblaunch.run.state import RunState

POLL_S = 0.05
_BEAT_S = 0.25
_FAREWELL_S = 5


class Watch:
    """Tells the other nodes of a failure here, and stops the run here for one of theirs."""

    def __init__(
        self, store: dist.Store, node: int, count: int, state: RunState, shared: Shared, timeout_s: float | None
    ) -> None:
        self._timeout_s = timeout_s
        self._store, self._node, self._state, self._shared = store, node, state, shared
        self._others = [each for each in range(count) if each != node]
        self._ended_at: float | None = None
        self._polled_at = time.monotonic()
        self._threads = [
            threading.Thread(target=each, name="nblaunch-nodes", daemon=True) for each in (self._poll, self._guard)
        ]
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        """Waits for the others, so that every command tells the truth about the whole job."""
        self._ended_at = time.monotonic()
        self._threads[1].join()

    def _fail(self, reason: str) -> None:
        with self._shared.guard:
            self._state.broke = self._state.broke or reason

    def _guard(self) -> None:
        """A call to the store over a cut link may never return."""
        while self._threads[0].is_alive():
            self._threads[0].join(_BEAT_S)
            if time.monotonic() - self._polled_at > link_timeout_s():
                self._fail("Lost contact with node 0.")
                return

    def _poll(self) -> None:
        heard = {node: (0, time.monotonic()) for node in self._others}
        try:
            while not self._step(heard):
                self._polled_at = time.monotonic()
                time.sleep(POLL_S if self._ended_at else _BEAT_S)
            self._store.add("left", 1)
            deadline = time.monotonic() + _FAREWELL_S
            while self._node == 0 and self._store.add("left", 0) <= len(self._others) and time.monotonic() < deadline:
                time.sleep(POLL_S)
        except dist.DistError:
            self._fail("Lost contact with node 0.")
        finally:
            del self._store

    def _step(self, heard: dict[int, tuple[int, float]]) -> bool:
        store, state, now = self._store, self._state, time.monotonic()
        has_ended = self._ended_at is not None
        store.add(f"beats/{self._node}", 1)
        if reason := self._own_failure():
            store.compare_set("failure", "", f"Node {self._node} failed: {self._shared.secrets.hide(reason)}")
        elif has_ended:
            store.set(f"done/{self._node}", "")
        running = [node for node in self._others if not store.check([f"done/{node}"])]
        for node in running:
            beats = store.add(f"beats/{node}", 0)
            heard[node] = heard[node] if beats == heard[node][0] else (beats, now)
            if now - heard[node][1] > link_timeout_s():
                store.compare_set("failure", "", f"Lost contact with node {node}.")
        failure = store.get("failure").decode() if store.check(["failure"]) else ""
        if failure and not failure.startswith(f"Node {self._node} "):
            self._fail(failure)
        return has_ended and bool(failure or not running or state.stop_reason == "interrupt")

    def _own_failure(self) -> str:
        state = self._state
        if state.stop_reason == "interrupt":
            return "it was interrupted."
        # A rank that only lost a peer leaves the other node time to say what happened.
        overdue = self._ended_at is not None and time.monotonic() - self._ended_at > 4 * _BEAT_S
        is_cause = state.stop_reason == "timeout" or state.broke or any(rank.status == "failed" for rank in state.ranks)
        return diagnosis.headline(state, self._timeout_s) if is_cause or (overdue and state.failed) else ""
