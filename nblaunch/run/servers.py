"""Get a supervisor: from the fork server, as a new interpreter, or by forking this process."""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import Any

from nblaunch import events
from nblaunch.channel import Channel
from nblaunch.modules import file_of, is_library_path, running_shell
from nblaunch.node.interpreter import Warmth, command
from nblaunch.run.supervisors import Supervisor, Team
from nblaunch.shipping.history import libraries_in_use
from nblaunch.system import anonymous_file

_SUPERVISOR = "nblaunch.node.supervisor"
_forking = threading.Lock()


def start_interpreter(
    module: str, path: list[str], environment: dict[str, str], errors: io.FileIO, *arguments: object
) -> tuple[Channel, subprocess.Popen[bytes]]:
    near, far = Channel.pair()
    with contextlib.closing(far):
        return (
            near,
            subprocess.Popen(
                command(module, path, far.fileno(), *arguments),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                pass_fds=[far.fileno()],
                start_new_session=True,  # out of reach of Jupyter's interrupts, which go to the kernel's process group
            ),
        )


class _ForkServer:
    """This process's end of its fork server, which starts on first use and again after a death."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._asked_for: Warmth | None = None
        self._library_specs: dict[str, object] = {}
        self._reloads = 0

    def warmth(self, environment: dict[str, str], namespace: dict[str, Any]) -> Warmth:
        libraries, path = libraries_in_use(namespace), library_path()
        for name in libraries:
            spec = sys.modules[name].__spec__  # importlib.reload() makes a new one
            self._reloads += self._library_specs.get(name, spec) is not spec
            self._library_specs[name] = spec
        installed = self._reloads, *(os.stat(folder).st_mtime_ns for folder in path[:-1])
        return Warmth(environment, path, installed, libraries, running_shell() is not None)

    def warm(self, warmth: Warmth) -> None:
        """Doesn't wait: the server gets to a fork only after all that it was asked before."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._errors = anonymous_file()
                # It would die with the calling thread, not with the process.
                parent = os.getpid() if threading.current_thread() is threading.main_thread() else None
                self._channel, self._process = start_interpreter(
                    "nblaunch.node.server", warmth.library_path, warmth.environment, self._errors, parent
                )
            if warmth != self._asked_for:
                self._channel.send(warmth)
                self._asked_for = warmth

    def fork(self, warmth: Warmth) -> Supervisor:
        near, far = Channel.pair()
        with self._lock, contextlib.closing(far):
            self.warm(warmth)
            self._channel.send(far)
            return Supervisor(near, io.FileIO(os.dup(self._errors.fileno())))

    def stop(self) -> None:
        with self._lock:
            if self._process:
                self._channel.close()
                self._errors.close()
                self._process.kill()
                self._process.wait()
            self._process = self._asked_for = None


class _Standby:
    """Under `spawn`: a supervisor that has imported torch by the time that a launch needs one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: tuple[Warmth, Supervisor, subprocess.Popen[bytes]] | None = None

    def warm(self, warmth: Warmth) -> Supervisor:
        warmth = warmth._replace(libraries=[])  # the ranks import those
        with self._lock:
            if not self._waiting or self._waiting[0] != warmth or self._waiting[2].poll() is not None:
                self.stop()
                errors = anonymous_file()
                channel, process = start_interpreter(_SUPERVISOR, warmth.library_path, warmth.environment, errors)
                self._waiting = warmth, Supervisor(channel, errors, process.wait), process
            return self._waiting[1]

    def take(self, warmth: Warmth) -> Supervisor:
        with self._lock:
            supervisor, self._waiting = self.warm(warmth), None
            return supervisor

    def stop(self) -> None:
        with self._lock:
            if self._waiting:
                _, supervisor, process = self._waiting
                process.kill()
                supervisor.close()
            self._waiting = None


server, standby = _ForkServer(), _Standby()
os.register_at_fork(after_in_child=server.__init__)  # type: ignore[misc]
os.register_at_fork(after_in_child=standby.__init__)  # type: ignore[misc]


def library_path() -> list[str]:
    """The import path without the user's own folders. nblaunch's comes last, as it may be one of them."""
    wanted = set(os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if torch_file := file_of(sys.modules.get("torch")):
        wanted.add(str(Path(torch_file).parents[1]))
    entries = [str(entry) for entry in sys.path if os.path.isabs(entry) and os.path.exists(entry)]
    return [*(entry for entry in entries if entry in wanted or is_library_path(entry)), str(Path(__file__).parents[2])]


def start_group(group: events.Group, warmth: Warmth) -> Team:
    first = group.placement.first_rank
    return Team().add(supervise(group, warmth), range(first, first + group.size))


def supervise(group: events.Group, warmth: Warmth) -> Supervisor:
    supervisor = _start_supervisor(group.start_method, warmth)
    supervisor.channel.send(group)
    return supervisor


def _start_supervisor(start_method: str, warmth: Warmth) -> Supervisor:
    if start_method == "forkserver":
        return server.fork(warmth)
    return standby.take(warmth) if start_method == "spawn" else _fork_this_process()


def _fork_this_process() -> Supervisor:
    """Call it from a new thread. OpenMP's pool belongs to the thread that used it, and would hang a fork of that."""
    supervisor, errors = import_module(_SUPERVISOR), anonymous_file()
    with _forking:  # or the child of another thread would inherit `descriptor`
        near, far = Channel.pair()
        descriptor = far.detach()
        if (pid := os.fork()) == 0:
            for standard, source in enumerate((os.open(os.devnull, os.O_RDONLY), errors.fileno(), errors.fileno())):
                os.dup2(source, standard)
            # The kernel's streams would write to its sockets.
            sys.stdout = sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
            supervisor.main(descriptor)
        os.close(descriptor)
    return Supervisor(near, errors, lambda: os.waitpid(pid, 0))
