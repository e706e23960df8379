"""A run, as the user holds it."""

from __future__ import annotations

import abc
import contextlib
import getpass
import signal
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from nblaunch import events
from nblaunch.errors import PLAIN, RED, LaunchError, lack_of_resources, shown_as
from nblaunch.planning.plan import Plan
from nblaunch.run import diagnosis
from nblaunch.run.machines import Machines
from nblaunch.run.session import Shared
from nblaunch.run.state import PendingPrompt, Phase, RunState
from nblaunch.run.tracebacks import without_colour
from nblaunch.shipping.reply import Answer

_FRAME_S = 0.05
_STACKS_PATIENCE_S = 2


class View(Protocol):
    tail_lines: int

    def begin(self, state: RunState, stop: Any) -> None: ...

    def draw(self, state: RunState, urgent: bool = False) -> None: ...

    def finish(self, state: RunState) -> None: ...

    def tell(self, notes: list[str]) -> None: ...


class Setting(NamedTuple):
    """What every kind of run is given."""

    plan: Plan
    state: RunState
    shared: Shared
    view: View
    gpu_held: str
    machines: Machines
    division: events.Division | None


class Failure(NamedTuple):
    report: str
    rank: int | None
    cause: BaseException | None


class Run(abc.ABC):
    """One launch, running or ended."""

    def __init__(self, setting: Setting) -> None:
        self.plan, self._state, self._shared, self._view, self._gpu_held, self._machines, self._division = setting
        self._results: Any = [None] * len(self._state.ranks)
        self._changed: Mapping[str, Any] = {}
        self._thread = threading.Thread(target=self._live, name="nblaunch-run", daemon=True)
        self._ended = threading.Event()
        self._drawer: threading.Thread | None = None
        self._is_shown = self._prompting = False
        self._notes_told = 0

    def __repr__(self) -> str:
        return f"<Run: {self.plan}, {self._state.status}>"

    @abc.abstractmethod
    def _attend(self) -> None:
        """On the run's own thread: see the ranks through to their end."""

    @abc.abstractmethod
    def _collect(self) -> None:
        """On the caller's thread, with interrupts held off: open the replies. It may be called again."""

    @abc.abstractmethod
    def _apply(self) -> None:
        """Likewise, after that: change the notebook."""

    @abc.abstractmethod
    def _failure(self) -> Failure | None: ...

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    @property
    def results(self) -> Any:
        """Each rank's or fold's value; None where there is none, or none yet."""
        if self.done:
            self._see_through()
        return self._results

    @property
    def changed(self) -> Mapping[str, Any]:
        """By name, the versions of variables that weren't applied to the notebook."""
        if self.done:
            self._see_through()
        return self._changed

    @property
    def divided(self) -> list[str]:
        """The class names of the modules whose calls were divided among the devices."""
        return list(self._state.divided)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each call of `nblaunch.log`, with `rank`, `step` and the logged names."""
        return list(self._state.metrics)

    def logs(self, rank: int = 0) -> str:
        """All that the rank, or the fold, has printed."""
        noun, count = self._state.noun, len(self._state.ranks)
        if rank not in range(count):
            raise ValueError(f"There is no {noun} {rank!r}: they go from 0 to {count - 1}.")
        return self._shared.folder.read(f"{noun}{rank}")

    def stacks(self) -> str:
        """Which rank is on which line."""
        asked_at, sessions = time.monotonic(), [each for each in self._shared.sessions if each.has_task]
        for session in sessions:
            session.send([(None, events.DumpStack())])
        ranks = [rank for session in sessions for rank in session.state.ranks]
        while any(rank.phase is not Phase.GONE and rank.stack_at < asked_at for rank in ranks):
            if self._ended.wait(_FRAME_S) or time.monotonic() - asked_at > _STACKS_PATIENCE_S:
                break
        return self._shared.secrets.hide(without_colour(self._whereabouts([each.state for each in sessions])))

    def _hide_secrets(self, answers: dict[int, Answer], in_values: bool) -> None:
        """Events are masked as they arrive. These are what else may be shown."""
        secrets = self._shared.secrets
        for answer in answers.values():
            answer.error = secrets.hide_in_error(answer.error)
            answer.value = secrets.hide_in_value(answer.value) if in_values else answer.value

    def _note(self, notes: list[str]) -> None:
        with self._shared.guard:
            for note in notes:
                self._state.note(self._shared.secrets.hide(note))

    def _whereabouts(self, running: list[RunState]) -> str:
        return diagnosis.whereabouts(self._state)

    def _interruption(self) -> str:
        return diagnosis.explain_interrupt(self._state)

    def stop(self) -> None:
        """Interrupt the ranks, and wait until they have ended."""
        if not self.done:
            self._shared.interrupts = max(1, self._shared.interrupts)
        self._see_through()

    def wait(self) -> Any:
        """Wait for the end, and apply the run's changes. Return the results, or raise what ended the run."""
        hide = self._shared.secrets.hide
        if self._see_through(applies=True) or self._state.stop_reason == "interrupt":
            raise shown_as(KeyboardInterrupt(), f"{RED}KeyboardInterrupt{PLAIN}\n\n{hide(self._interruption())}")
        if failure := self._failure():
            error = LaunchError(without_colour(hide(failure.report)), failure.rank, self._results)
            raise shown_as(error, f"{RED}LaunchError{PLAIN}: {hide(failure.report)}") from failure.cause
        return self._results

    def _draw_in_background(self) -> None:
        while not self._ended.wait(_FRAME_S):
            with self._shared.guard:
                if self._state.prompts:
                    self._state.notice = "A rank is waiting for input. Call .wait() on the run to answer."
                self._view.draw(self._state)
        self._view.finish(self._state)

    def _live(self) -> None:
        state, folder = self._state, self._shared.folder
        try:
            with self._machines.attending(state, self._shared):
                self._attend()
        except BaseException as error:
            state.broke = (
                lack_of_resources(error) or f"nblaunch failed while attending the run:\n{traceback.format_exc()}"
            )
        finally:
            with self._shared.guard:
                if folder.failure:
                    state.note(f"The logs in {folder.path} are incomplete: {folder.failure.strerror}.")
                state.ended_at, state.notice = time.monotonic(), ""
            self._ended.set()

    def _see_through(self, applies: bool = False) -> bool:
        """Attend the run to its end, and take its results. Return whether the user interrupted meanwhile."""
        before = self._shared.interrupts
        with self._counting_interrupts():
            try:
                if self._thread.ident is None:
                    self._thread.start()
                while not self._ended.wait(_FRAME_S):
                    self._draw_and_prompt()
                for thread in filter(None, (self._thread, self._drawer)):
                    thread.join()
                self._collect()
                if applies:
                    self._apply()
            finally:
                if not self.done:  # as when a signal handler raises SystemExit: no rank may run on unattended
                    self._shared.interrupts = 2
                elif not self._is_shown and not self._drawer:
                    self._is_shown = True
                    self._view.finish(self._state)
                notes, self._notes_told = self._state.notes[self._notes_told :], len(self._state.notes)
                self._view.tell(notes)
        return self._shared.interrupts > before

    @contextlib.contextmanager
    def _counting_interrupts(self) -> Iterator[None]:
        """Interrupts go to the ranks. None is raised here, where it could leave a result half applied."""

        def count(*_: object) -> None:
            self._shared.interrupts += 1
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

    def _draw_and_prompt(self) -> None:
        with self._shared.guard:
            prompt = self._state.prompts[0] if self._state.prompts else None
            if not self._drawer:
                self._view.draw(self._state, urgent=prompt is not None)
        if prompt:
            if not prompt.asker.stop_reason and not self._shared.interrupts:
                self._ask_user(prompt)
            self._state.prompts.popleft()

    def _ask_user(self, prompt: PendingPrompt) -> None:
        try:
            self._prompting = True
            text = (getpass.getpass if prompt.secret else input)(prompt.text)
            self._prompting = False
        except KeyboardInterrupt:
            self._shared.interrupts = max(1, self._shared.interrupts)
        except (EOFError, NotImplementedError, OSError):
            self._prompting = False
            if any(rank.debugging for rank in prompt.asker.ranks):
                self._state.note("The debugger wasn't opened: this notebook or script has no stdin.")
            prompt.answer(RuntimeError("input() and pdb need an answer, but this notebook or script has no stdin."))
        else:
            prompt.answer(text)


# These two are functions so that a run's methods are only those that users call.


def start_in_background(run: Run) -> None:
    def interrupt(*_: object) -> None:
        run._shared.interrupts += not run.done

    run._view.begin(run._state, interrupt)
    run._drawer = threading.Thread(target=run._draw_in_background, name="nblaunch-view", daemon=True)
    run._thread.start()
    run._drawer.start()


def pass_signal_on(run: Run, number: int) -> None:
    """Stop the ranks with this signal. It is safe in a signal handler."""
    run._shared.signal = number
    run._shared.interrupts += 1
