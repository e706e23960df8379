"""A rank's line to the notebook, and the interrupts that come from it."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from nblaunch import events
from nblaunch.channel import Channel
from nblaunch.modules import is_library_path
from nblaunch.ranks.traces import is_lost_peer

_STUCK_AFTER_S = 2

_links: list[Link] = []


class Link:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._thread = threading.current_thread()
        self._tickets = itertools.count()
        self._asking = threading.Lock()
        self._in_user_code = False
        self._mid_message = False
        self._interrupt_due = self._was_interrupted = False
        self._task_count = 0
        _links.append(self)

    def tell(self, event: object) -> None:
        if not self._channel.closed:  # it is, in a loader worker
            with self._whole_message():
                self._channel.send(event)

    def tell_in_order(self, event: events.Displayed | events.Cleared) -> None:
        """Returns once the supervisor has it, so that it stays between what is printed before and after."""
        if not self._channel.closed:
            self.ask(event)

    def receive(self) -> Any:
        # A replica thread can only be interrupted between waits.
        timeout_s = None if threading.current_thread() is threading.main_thread() else 0.1
        while not self._channel.readable(timeout_s):
            pass
        with self._whole_message():
            return self._channel.receive()

    def ask(self, about: Any) -> Any:
        if self._channel.closed:
            raise RuntimeError(
                "Only a rank itself can do this, not a process that it started, such as a loader worker."
            )
        with self._asking:
            ticket = next(self._tickets)
            self.tell(events.Question(ticket, about))
            while getattr(answer := self.receive(), "ticket", None) != ticket:  # as for a question given up on
                pass
        if isinstance(answer.value, Exception):
            raise answer.value
        return answer.value

    def start_task(self) -> None:
        """An interrupt that came too late for the task before isn't meant for this one."""
        self._task_count += 1
        self._interrupt_due = self._was_interrupted = False

    def close(self) -> None:
        self._channel.close()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """The only place where KeyboardInterrupt is raised. One that came earlier is raised on entry."""
        self._in_user_code = True
        try:
            self._raise_if_due()
            yield
        finally:
            self._in_user_code = False

    @contextlib.contextmanager
    def _whole_message(self) -> Iterator[None]:
        if threading.current_thread() is not self._thread:
            yield
            return
        try:
            self._mid_message = True
            yield
        finally:
            self._mid_message = False
        self._raise_if_due()

    def interrupt(self) -> None:
        if self._was_interrupted:  # replicas that share a process group each get every replica's signal
            return
        self._interrupt_due = self._was_interrupted = True
        if threading.current_thread() is self._thread:
            self._raise_if_due()
        elif self._in_user_code and not self._mid_message:
            self._interrupt_due = False
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(KeyboardInterrupt))

    def unstick_with(self, abandon_collective: Callable[[], None]) -> None:
        """Python handles no signal inside a collective, which never returns if a peer's machine or GPU is gone."""
        if threading.current_thread() is not threading.main_thread():
            return
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)

        def watch() -> None:
            while True:
                if signal.SIGINT in os.read(signals, 512):
                    task = self._task_count
                    time.sleep(_STUCK_AFTER_S)
                    is_unanswered = self._in_user_code and not self._was_interrupted and task == self._task_count
                    if is_unanswered and signal.getsignal(signal.SIGINT) is _on_interrupt:
                        abandon_collective()

        threading.Thread(target=watch, name="nblaunch-unstick", daemon=True).start()

    def _raise_if_due(self) -> None:
        if self._interrupt_due and self._in_user_code and not self._mid_message:
            self._interrupt_due = False
            self.tell(events.Unwinding())
            if not _is_cleaning_up_after_lost_peer():
                raise KeyboardInterrupt


def _is_cleaning_up_after_lost_peer() -> bool:
    """A peer's exit may reach the user's `finally` block first. The interrupt must not cut that save short."""
    error = sys.exc_info()[1]
    if error is None or error.__traceback__ is None or not is_lost_peer(error):
        return False
    return not is_library_path(error.__traceback__.tb_frame.f_code.co_filename)


def _on_interrupt(*_: object) -> None:
    for link in _links:
        link.interrupt()


def listen_for_interrupts() -> None:
    signal.signal(signal.SIGINT, _on_interrupt)
