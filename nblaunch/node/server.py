"""The fork server: an interpreter that has imported the notebook's libraries, and done nothing else.

It runs no code of the user's and touches no device, so a fork of it is as good as a new process.
When what it imported goes stale, it replaces itself and keeps its place on the channel.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterator
from importlib import import_module
from types import FrameType
from typing import Any, NoReturn

from nblaunch import system
from nblaunch.channel import Channel
from nblaunch.node.interpreter import Warmth, command

_ALWAYS = ("nblaunch.node.supervisor", "nblaunch.training.prepare", "numpy.random", "multiprocessing.popen_fork")
# The first optimizer imports it, which takes longer than all the rest of a launch.
_FOR_OPTIMIZERS = "torch._dynamo"
# Native code reads these as it loads, where we can't watch.
_NATIVE_PREFIXES = (
    *("LD_", "DYLD_", "PYTHON", "MALLOC_", "GLIBC_", "LC_", "LANG"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_"),
    *("TORCH", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "NPY_", "ARROW_", "OPENCV_", "TF_", "XLA_"),
)
# A library that reads one of these as it is imported has to be imported by each rank...
_PER_RANK = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
    *("ACCELERATE_USE_CPU", "ACCELERATE_MIXED_PRECISION"),
)
# ...unless the rank corrects it afterwards, or it only names log files.
_CORRECTED_IN_RANKS = ("lightning", "pytorch_lightning", "torchmetrics", "torch.")


class _Server:
    def __init__(self, notebook: Channel, parent: int | None, left_to_ranks: set[str]) -> None:
        self._notebook, self._parent, self._left_to_ranks = notebook, parent, left_to_ranks
        self._warmth: Warmth | None = None
        self._started_with = dict(os.environ)
        self._variables_read: set[str] = set()
        self._read_rank_variable = False

    def serve(self) -> None:
        while True:
            # Supervisors are reaped for us while we wait. During an import, that would hide exit codes from it.
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            request = self._notebook.receive()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if isinstance(request, Warmth):
                self.warm(request)
            else:
                self._fork(request)

    def warm(self, warmth: Warmth) -> None:
        if self._is_stale(warmth):
            self._start_over(warmth)
        if self._warmth is None:
            self._import_essentials(warmth)
        self._warmth = warmth
        for name in (_FOR_OPTIMIZERS, *warmth.libraries):
            if name not in sys.modules and name not in self._left_to_ranks:
                self._import_library(name, warmth)
        import_module("nblaunch.worker.threads").limit_threads(1)
        gc.freeze()  # or each rank's first collection would copy every page

    def _is_stale(self, warmth: Warmth) -> bool:
        before, wanted = self._started_with, warmth.environment
        changed = [
            name
            for name in before.keys() | wanted.keys()
            # A library may have set it on import, here just as in the notebook.
            if wanted.get(name) not in (before.get(name), os.environ.get(name))
        ]
        if self._warmth and self._warmth[1:3] != warmth[1:3]:
            return True
        if any(name in self._variables_read or name.startswith(_NATIVE_PREFIXES) for name in changed):
            return True
        for name in changed:
            if name in wanted:
                os.environ[name] = before[name] = wanted[name]
            else:
                os.environ.pop(name, None)
                before.pop(name, None)
        return False

    def _import_essentials(self, warmth: Warmth) -> None:
        with system.watching_environment(self._note_read):
            import_module("torch").set_num_threads(1)  # OpenMP's pool doesn't survive a fork
            for name in _ALWAYS:
                import_module(name)
            import_module("nblaunch.worker.rehearsal").rehearse()
            if warmth.interactive:
                import_module("nblaunch.worker.shell").start_shell()

    def _import_library(self, name: str, warmth: Warmth) -> None:
        self._read_rank_variable = False
        with (
            system.watching_environment(self._note_read),
            _keeping_exit_hooks(),
            contextlib.suppress(Exception, SystemExit),
        ):
            import_module(name)
        if name not in sys.modules:
            self._left_to_ranks.add(name)
        if self._read_rank_variable or threading.active_count() > 1 or _has_started_a_device():
            self._left_to_ranks.add(name)
            self._start_over(warmth)

    def _note_read(self, name: str, asker: FrameType) -> None:
        self._variables_read.add(name)
        if name in _PER_RANK and not str(asker.f_globals.get("__name__")).startswith(_CORRECTED_IN_RANKS):
            self._read_rank_variable = True

    def _start_over(self, warmth: Warmth) -> NoReturn:
        handover = system.anonymous_file()
        handover.write(pickle.dumps((warmth, self._left_to_ranks)))
        handover.seek(0)
        for descriptor in (handover.fileno(), self._notebook.fileno()):
            os.set_inheritable(descriptor, True)
        arguments = command(__name__, warmth.library_path, self._notebook.fileno(), self._parent, handover.fileno())
        os.execve(arguments[0], arguments, warmth.environment)

    def _fork(self, channel: Channel) -> None:
        descriptor = channel.detach()
        if os.fork() == 0:
            import_module("nblaunch.node.supervisor").main(descriptor)
        os.close(descriptor)


def _has_started_a_device() -> bool:
    xla = sys.modules.get("_XLAC")
    return system.cuda_driver_started() or bool(xla and xla._xla_runtime_is_initialized())


@contextlib.contextmanager
def _keeping_exit_hooks() -> Iterator[None]:
    hooks, register = import_module("nblaunch.worker.process").inherited_exit_hooks, atexit.register
    server = os.getpid()

    def keep(hook: Any, /, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != server:  # called in a rank, by a module that imported this very function
            return register(hook, *args, **kwargs)
        if not str(getattr(hook, "__module__", "")).startswith("torch."):  # those only print statistics
            hooks.append(functools.partial(hook, *args, **kwargs))
        return hook

    atexit.register = keep
    try:
        yield
    finally:
        atexit.register = register


def main(descriptor: int, parent: int | None, handover: int | None = None) -> NoReturn:
    if parent:  # a long import would delay our seeing the end of the channel
        system.die_with_parent(parent)
    warmth, left_to_ranks = None, set[str]()
    if handover is not None:
        with open(handover, "rb") as file:
            warmth, left_to_ranks = pickle.load(file)
    server = _Server(Channel(descriptor), parent, left_to_ranks)
    with contextlib.suppress(EOFError):
        if warmth:
            server.warm(warmth)
        server.serve()
    os._exit(0)
