"""A run, as the user holds it."""

from __future__ import annotations

import contextlib
import getpass
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol

from nblaunch import events, phrases
from nblaunch.errors import LaunchError, shown_as
from nblaunch.planning.plan import Plan
from nblaunch.run import diagnosis
from nblaunch.run.folder import RunFolder
from nblaunch.run.monitor import Monitor
from nblaunch.run.state import Phase, RunState
from nblaunch.run.tracebacks import PLAIN, RED, without_colour
from nblaunch.shipping.outbound import Shipment
from nblaunch.shipping.parcel import OBJECT_GROWTH, fits_in_memory
from nblaunch.shipping.receipt import Receipt, receive
from nblaunch.shipping.work import Cell

_FRAME_S = 0.05
_STACKS_PATIENCE_S = 2


class View(Protocol):
    def draw(self, state: RunState, urgent: bool = False) -> None: ...

    def finish(self, state: RunState) -> None: ...


class Run:
    """One launch, running or ended."""

    def __init__(
        self,
        plan: Plan,
        shipment: Shipment,
        state: RunState,
        monitor: Monitor,
        folder: RunFolder,
        view: View,
        gpu_held: str,
    ) -> None:
        self.plan = plan
        self.results: list[Any] = [None] * plan.num_processes
        """Each rank's value; None for a rank that gave none."""
        self.changed: dict[str, Any] = {}
        """By name, rank 0's copies of what a function changed and didn't return."""
        self._shipment: Shipment | None = shipment
        self._state, self._monitor, self._folder, self._gpu_held = state, monitor, folder, gpu_held
        self._view: View | None = view
        self._errors: dict[int, BaseException | None] = {}

    def __repr__(self) -> str:
        return f"<Run: {self.plan}, {self._state.status}>"

    @property
    def done(self) -> bool:
        return self._monitor.finished.is_set()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each call of `nblaunch.log`, with `rank`, `step` and the logged names."""
        return list(self._state.metrics)

    def logs(self, rank: int = 0) -> str:
        """All that the rank has printed."""
        if rank not in range(self.plan.num_processes):
            raise ValueError(
                f"There is no rank {rank!r}: this run has {phrases.ranks(range(self.plan.num_processes))}."
            )
        return self._folder.read(rank)

    def stacks(self) -> str:
        """Which rank is on which line."""
        asked_at, ranks = time.monotonic(), self._state.ranks
        self._monitor.send((rank.rank, events.DumpStack()) for rank in ranks if rank.joined)
        while any(rank.joined and rank.phase is not Phase.GONE and rank.stack_at < asked_at for rank in ranks):
            if self._monitor.finished.wait(_FRAME_S) or time.monotonic() - asked_at > _STACKS_PATIENCE_S:
                break
        return self._monitor.secrets.hide(without_colour(diagnosis.whereabouts(self._state)))

    def stop(self) -> None:
        """Interrupt the ranks, and wait until they have ended."""
        if not self.done:
            self._monitor.interrupts = max(1, self._monitor.interrupts)
        self._see_through()

    def wait(self) -> list[Any]:
        """Wait for the end. Return each rank's value, or raise what ended the run."""
        if self._see_through() or self._state.stop_reason == "interrupt":
            report = self._monitor.secrets.hide(diagnosis.explain_interrupt(self._state))
            raise shown_as(KeyboardInterrupt(), f"{RED}KeyboardInterrupt{PLAIN}\n\n{report}")
        if self._state.status != "done":
            culprit = diagnosis.culprit(self._state) if self._state.stop_reason != "timeout" else None
            report = self._monitor.secrets.hide(
                diagnosis.explain(self._state, self.plan.options.timeout, self._gpu_held)
            )
            error = LaunchError(without_colour(report), culprit.rank if culprit else None, self.results)
            raise shown_as(error, f"{RED}LaunchError{PLAIN}: {report}") from self._errors.get(
                culprit.rank if culprit else -1
            )
        return self.results

    def _see_through(self) -> bool:
        """Attend the run to its end, and take its results. Return whether the user interrupted."""
        before = self._monitor.interrupts
        with self._counting_interrupts():
            try:
                self._monitor.start()
                while not self._monitor.finished.wait(_FRAME_S):
                    self._draw()
                self._monitor.thread.join()
                self._collect()
            except LaunchError:
                raise
            except BaseException:  # such as SystemExit from a signal handler: no rank may run on unattended
                self._monitor.interrupts = 2
                raise
            finally:
                if self._view and self.done:
                    view, self._view = self._view, None
                    view.finish(self._state)
        return self._monitor.interrupts > before

    @contextlib.contextmanager
    def _counting_interrupts(self) -> Iterator[None]:
        """Interrupts go to the ranks. None is raised here, where it could leave a result half applied."""
        self._prompting = False

        def count(*_: object) -> None:
            self._monitor.interrupts += 1
            if self._prompting:
                self._prompting = False
                raise KeyboardInterrupt

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGINT, count)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def _draw(self) -> None:
        prompts = self._state.prompts
        with self._monitor.lock:
            if self._view:
                self._view.draw(self._state, urgent=bool(prompts))
        if prompts:
            rank, ticket, prompt = prompts[0]
            if not self._state.stop_reason and not self._monitor.interrupts:
                self._ask_user(rank, ticket, prompt)
            with self._monitor.lock:
                prompts.remove((rank, ticket, prompt)) if (rank, ticket, prompt) in prompts else None

    def _ask_user(self, rank: int, ticket: int, prompt: events.Prompt) -> None:
        answer: str | Exception
        try:
            self._prompting = True
            answer = (getpass.getpass if prompt.secret else input)(f"[rank {rank}] {prompt.text}")
            self._prompting = False
        except KeyboardInterrupt:
            self._monitor.interrupts = max(1, self._monitor.interrupts)
            return
        except (EOFError, NotImplementedError, OSError):
            self._prompting = False
            answer = RuntimeError(
                "input() and the debugger need someone to answer, but this notebook or script has no stdin."
            )
            if self._state.ranks[rank].debugging:
                self._state.note("The debugger wasn't opened: this notebook or script has no stdin.")
        self._monitor.send([(rank, events.Answer(ticket, answer))])

    def _collect(self) -> None:
        shipment, replies = self._shipment, self._monitor.replies
        if shipment is None:
            return
        needed = OBJECT_GROWTH * sum(reply.size - reply.index_offset for reply in replies.values())
        if not fits_in_memory(needed):
            raise LaunchError(
                f"The results need about {phrases.size(needed)} of memory, which the kernel doesn't have. They are "
                "kept until the next launch: free some memory, and call nblaunch.last_run().wait()."
            )
        self._shipment = None
        receipts = {rank: _open(replies.pop(rank), shipment) for rank in sorted(replies)}
        for rank, receipt in receipts.items():
            self.results[rank], self._errors[rank] = receipt.value, receipt.error
            self.changed.update(receipt.changed)
            for note in receipt.notes:
                self._state.note(self._monitor.secrets.hide(note))
        if isinstance(shipment.work, Cell):
            self._gather(shipment.work, shipment.namespace, receipts)
        if self.changed:
            self._state.note(
                f"The function changed {phrases.quoted(self.changed)} without returning the result, so the notebook's "
                "copy is as it was. Rank 0's is in nblaunch.last_run().changed."
            )

    def _gather(self, cell: Cell, namespace: dict[str, Any], receipts: dict[int, Receipt]) -> None:
        ranks = range(self.plan.num_processes)
        gathered = [receipts[rank].gathered if rank in receipts else {} for rank in ranks]
        for name in cell.gather:
            missing = [rank for rank in ranks if name not in gathered[rank]]
            if len(missing) < len(ranks):
                namespace[name] = [each.get(name) for each in gathered]
            if missing:
                outcome = "has None there" if len(missing) < len(ranks) else "wasn't gathered"
                self._state.note(f"`{name}` didn't come from {phrases.ranks(missing)}, so it {outcome}.")
        if receipts and 0 not in receipts:
            self._state.note("Rank 0 couldn't answer, so the notebook's variables are as they were before the cell.")


def _open(reply: events.Parcel, shipment: Shipment) -> Receipt:
    with reply.file:
        return receive(reply, shipment)
