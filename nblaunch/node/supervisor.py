"""One per group: starts the ranks, passes messages both ways, and leaves no process behind.

It decides nothing, except to end everything when the notebook is gone.
"""

from __future__ import annotations

import contextlib
import functools
import os
import selectors
import signal
import socket
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import psutil

from nblaunch import events, system
from nblaunch.channel import Channel
from nblaunch.errors import OptionError
from nblaunch.node import stacks
from nblaunch.node.backends import start_ranks
from nblaunch.node.outbox import Outbox
from nblaunch.node.store import listen, serve_store
from nblaunch.worker.life import CheckIn
from nblaunch.worker.process import STACK_SIGNAL

_PIPE_BYTES = 65536
_OUTPUT_REST_S = 0.005
_RESEND_S = 0.002
_AHEAD_DELAY_S = 0.015
_DUMP_POLL_S = 0.01
_DUMP_PATIENCE_S = 1
_EXIT_PATIENCE_S = 5


class _Supervisor:
    def __init__(self, notebook: Channel, outbox: Outbox, group: events.Group) -> None:
        self._notebook, self._outbox, self._size = notebook, outbox, group.size
        self._members: dict[int, CheckIn] = {}
        self._exited: set[int] = set()
        self._paused: set[int] = set()
        self._has_task = False
        self._dump_offsets: dict[int, int] = {}
        self._awaiting_dump: dict[int, list[Callable[[], object]]] = {}
        self._timers: list[tuple[float, Callable[[], object]]] = []

        place = group.placement
        listener = listen(place.address, place.port) if place.hosts_store else None
        self._port = listener.getsockname()[1] if listener else place.port
        if listener:
            os.register_at_fork(after_in_child=listener.close)
        self._door, far = Channel.pair()
        with socket.socket(fileno=far.detach()) as door:
            self._children = start_ranks(group._replace(placement=place._replace(port=self._port)), door)
        # The store starts a thread, so it comes after the ranks are forked.
        self._store = listener and serve_store(listener)

        self._selector = selectors.DefaultSelector()
        self._selector.register(notebook, selectors.EVENT_READ, self._on_command)
        self._selector.register(self._door, selectors.EVENT_READ, self._on_door)
        for child in self._children:
            self._selector.register(child.sentinel, selectors.EVENT_READ, functools.partial(self._on_child_end, child))

    def run(self) -> None:
        while len(self._exited) < self._size:
            self._outbox.send_what_fits()
            waits_s = [at - time.monotonic() for at, _ in self._timers] + [_RESEND_S] * (not self._outbox.is_empty)
            for key, _ in self._selector.select(min(waits_s, default=None)):
                if key.fd in self._selector.get_map():
                    key.data()
            for timer in [timer for timer in self._timers if timer[0] <= time.monotonic()]:
                self._timers.remove(timer)
                timer[1]()
        self._outbox.send_what_fits()
        for child in self._children:
            child.join(_EXIT_PATIENCE_S)

    def _after(self, delay_s: float, action: Callable[[], object]) -> None:
        self._timers.append((time.monotonic() + delay_s, action))

    def _on_command(self) -> None:
        rank, command = self._notebook.receive()
        self._has_task = True
        self._obey(rank, command)
        while self._paused:
            system.signal_group(self._paused.pop(), signal.SIGCONT)

    def _pause(self, member: CheckIn) -> None:
        """gloo's thread wakes a hundred times a second, for however many hours the rank waits."""
        if not self._has_task:
            self._paused.add(member.process_group)
            system.signal_group(member.process_group, signal.SIGSTOP)

    def _obey(self, rank: int | None, command: Any) -> None:
        if rank is None:
            for each in self._members:
                self._obey(each, command)
        elif rank not in self._exited:
            member = self._members[rank]
            match command:
                case events.Interrupt(number):
                    # With a signal pending, the main thread might not get this one, and would sleep through it.
                    self._after_dump(member, lambda: system.signal_group(member.process_group, number))
                case events.Kill():
                    system.signal_group(member.process_group, signal.SIGKILL)
                case events.DumpStack():
                    self._ask_for_dump(member)
                    self._after_dump(member, lambda: self._forward_stack(member))
                case _:
                    if isinstance(command, events.Task):  # an interrupt still held back was for the task before
                        self._awaiting_dump.get(member.pid, []).clear()
                    member.channel.send(command)

    def _ask_for_dump(self, member: CheckIn) -> None:
        if member.pid in self._awaiting_dump:  # replica threads share one
            return
        self._awaiting_dump[member.pid] = []
        sizes, deadline = [os.fstat(member.stacks.fileno()).st_size], time.monotonic() + _DUMP_PATIENCE_S

        def look() -> None:
            sizes.append(os.fstat(member.stacks.fileno()).st_size)
            if sizes[0] < sizes[-2] == sizes[-1] or time.monotonic() > deadline:
                for action in self._awaiting_dump.pop(member.pid):
                    action()
            else:
                self._after(_DUMP_POLL_S, look)

        with contextlib.suppress(ProcessLookupError):
            os.kill(member.pid, STACK_SIGNAL)
        self._after(_DUMP_POLL_S, look)

    def _after_dump(self, member: CheckIn, action: Callable[[], object]) -> None:
        if member.pid in self._awaiting_dump:
            self._awaiting_dump[member.pid].append(action)
        else:
            action()

    def _on_door(self) -> None:
        try:
            member = self._door.receive()
        except EOFError:
            self._selector.unregister(self._door)
            return
        if isinstance(member, events.Broke):
            if not self._exited and len(self._members) < self._size:
                raise ChildProcessError(member.reason)
            return
        self._members[member.rank] = member
        os.set_blocking(member.output.fileno(), False)
        self._watch_output(member)
        self._selector.register(member.channel, selectors.EVENT_READ, lambda: self._on_event(member))
        self._outbox.put(member.rank, events.Joined(member.pid, member.process_group, self._port))

    def _on_child_end(self, child: Any) -> None:
        self._selector.unregister(child.sentinel)
        while self._door.fileno() in self._selector.get_map() and self._door.readable():
            self._on_door()
        is_rank = any(member.pid == child.pid for member in self._members.values())
        if not is_rank and len(self._members) < self._size:
            child.join()
            raise ChildProcessError(f"A rank ended with exit code {child.exitcode} while starting.")

    def _watch_output(self, member: CheckIn) -> None:
        self._selector.register(member.output, selectors.EVENT_READ, lambda: self._on_output(member))

    def _on_output(self, member: CheckIn) -> None:
        data = self._forward_output(member)
        if data is not None and len(data) < _PIPE_BYTES // 4:
            # Resting lets a chatty rank's writes gather, instead of waking three processes for each.
            self._selector.unregister(member.output)
            if data:
                self._after(_OUTPUT_REST_S, lambda: self._watch_output(member))

    def _forward_output(self, member: CheckIn) -> bytes | None:
        data = member.output.read(_PIPE_BYTES)
        if data:
            self._outbox.put(member.rank, events.Output(data))
        return data

    def _on_event(self, member: CheckIn) -> None:
        try:
            event = member.channel.receive()
        except EOFError:
            self._on_exit(member)
            return
        self._forward_output(member)  # what it printed before the event comes before it
        match event:
            case events.Waiting():
                self._pause(member)
            case events.Question(ticket, events.Displayed() | events.Cleared() as shown):
                member.channel.send(events.Answer(ticket, None))
                self._outbox.put(member.rank, shown)
            case _:
                self._outbox.put(member.rank, event)

    def _on_exit(self, member: CheckIn) -> None:
        self._selector.unregister(member.channel)
        self._exited.add(member.rank)
        child = next((child for child in self._children if child.pid == member.pid), None)
        if child and member.process_group == member.pid and len(self._children) == self._size:
            self._outbox.send_what_fits()
            _wait_for_exit(member.pid)
            system.signal_group(member.process_group, signal.SIGKILL)  # its loader workers hold its connections
            child.join()
        self._forward_output(member)
        dump = self._forward_stack(member)
        crash = stacks.fatal_signal(dump)
        self._outbox.put(member.rank, events.Exited(child.exitcode if child else crash and -crash))

    def _forward_stack(self, member: CheckIn) -> str:
        offset = self._dump_offsets.get(member.rank, 0)
        dump = os.pread(member.stacks.fileno(), 2**22, offset).decode(errors="replace")
        self._dump_offsets[member.rank] = offset + len(dump)
        if dump:
            self._outbox.put(member.rank, events.Stack(stacks.last_stack(dump, member.thread)))
        return dump


def _wait_for_exit(pid: int) -> None:
    """A rank closes its channel just before it exits. It is left unreaped, so that its id stays its own."""
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.0005)


def _end_descendants() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG) != (0, 0):
                continue
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.001)


def main(descriptor: int) -> NoReturn:
    """The whole life of a supervisor process."""
    notebook = Channel(descriptor)
    outbox = Outbox(notebook)
    try:
        if os.getsid(0) != os.getpid():
            os.setsid()  # out of reach of Jupyter's interrupts, which go to the kernel's process group
        system.adopt_orphans()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        group: events.Group = notebook.receive()
        # The cell that asked for them should end first. If they are dismissed by then, none need start.
        if group.ahead and notebook.readable(_AHEAD_DELAY_S):
            raise EOFError
        _Supervisor(notebook, outbox, group).run()
    except EOFError:
        pass
    except (ChildProcessError, OptionError) as error:
        outbox.put(None, events.Broke(str(error)))
    except BaseException:
        outbox.put(None, events.Broke(f"The ranks' supervisor failed:\n{traceback.format_exc()}"))
    finally:
        try:
            _end_descendants()
            outbox.close()
        finally:
            os._exit(0)
