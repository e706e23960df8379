"""Turn a new process into a rank's: surroundings, streams, signals, and at the end, exit hooks."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import io
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TextIO

from nblaunch import system
from nblaunch.events import Group
from nblaunch.modules import file_of
from nblaunch.ranks import context
from nblaunch.ranks.link import listen_for_interrupts
from nblaunch.worker.imports import find_off_the_path, send_definitions_to_children

# Ignored by default, and no training library claims it.
STACK_SIGNAL = signal.SIGURG
_THREAD_PATIENCE_S = 3

# Hooks that libraries registered as the server imported them. They are each rank's to run.
inherited_exit_hooks: list[Callable[[], object]] = []


def die_with_starter() -> None:
    if starter := multiprocessing.parent_process():
        system.die_with_parent(starter.pid or 0)


def adopt_surroundings(group: Group) -> None:
    os.setpgid(0, 0)  # so that one signal reaches the rank and all that it starts
    die_with_starter()
    system.volunteer_for_oom_kill()
    listen_for_interrupts()
    for name in os.environ.keys() - group.environment.keys():
        del os.environ[name]
    os.environ.update(group.environment, TORCHELASTIC_RESTART_COUNT=str(group.attempt))
    time.tzset()
    os.chdir(group.folder)
    sys.path[:] = group.import_path
    sys.argv[:] = group.arguments
    for name, file in group.own_modules.items():
        if file_of(sys.modules.get(name)) not in (None, file):  # a library, which the user's file hides
            del sys.modules[name]
    find_off_the_path(group.own_modules)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else None, force=True)  # it is the quickest
    send_definitions_to_children()
    _reset_exit_hooks()


def _reset_exit_hooks() -> None:
    atexit._clear()
    finalizers: Any = weakref.finalize
    for inherited in list(finalizers._registry):
        inherited.atexit = False
    finalizers._registered_with_atexit = False
    for hook in (logging.shutdown, *inherited_exit_hooks):
        atexit.register(hook)


def unbuffered_text(descriptor: int) -> TextIO:
    # Unbuffered, so that a crash keeps its last words.
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, encoding="utf-8", errors="backslashreplace", write_through=True)


class _ReplicaOutput:
    """Stands for the stream of whichever replica thread uses it."""

    def __getattr__(self, name: str) -> Any:
        replica = context.current()
        return getattr(replica.output if replica else sys.__stderr__, name)


def capture_output(descriptor: int, *, per_thread: bool) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    inherited = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = (_ReplicaOutput() if per_thread else unbuffered_text(each) for each in (1, 2))
    for logger in logging.root.manager.loggerDict.values():
        for handler in getattr(logger, "handlers", ()):
            if vars(handler).get("stream") in inherited:
                handler.stream = sys.stderr


def record_stacks(*, all_threads: bool) -> io.FileIO:
    """A file that gets this process's stack on a crash or on STACK_SIGNAL, even in native code."""
    file = system.anonymous_file()
    faulthandler.enable(file, all_threads=all_threads)
    faulthandler.register(STACK_SIGNAL, file, all_threads=all_threads)
    return file


def run_exit_hooks(*, wait_for_threads: bool) -> None:
    """What the interpreter would do at exit, which a forked process skips."""
    if wait_for_threads:
        _finish_threads()
    atexit._run_exitfuncs()
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(ValueError, OSError):
                each.flush()
    system.libc.fflush(None)


def _finish_threads() -> None:
    working = [each for each in threading.enumerate() if not each.daemon and each is not threading.current_thread()]

    def finish() -> None:
        for hook in reversed(vars(threading)["_threading_atexits"]):  # these tell idle pool threads to end
            hook()
        for thread in working:
            thread.join()

    if working:
        finisher = threading.Thread(target=finish, daemon=True)
        finisher.start()
        finisher.join(_THREAD_PATIENCE_S)
    if stray := [thread.name for thread in working if thread.is_alive()]:
        context.note(f"Still running at the end, and stopped: thread {', '.join(stray)}. Join it to wait for it.")
