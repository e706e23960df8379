"""The notebook's end of a bridge."""

from __future__ import annotations

import contextlib
import io
import os
import shlex
import sys
import threading
from typing import Any

from nblaunch.channel import Channel
from nblaunch.errors import LaunchError
from nblaunch.remote.tunnel import GREETING, link_timeout_s
from nblaunch.run.servers import library_path, start_interpreter
from nblaunch.run.supervisors import Supervisor
from nblaunch.system import anonymous_file

PYTHON_VARIABLE = "NBLAUNCH_REMOTE_PYTHON"

# It must still speak where nblaunch, or the same Python, is missing.
_BOOTSTRAP = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry] + [{package_folder!r}]
try:
    from nblaunch.remote.relay import main
except Exception as error:
    python = "Python %d.%d at %s" % (sys.version_info[0], sys.version_info[1], sys.executable)
    print({greeting!r} + "%s, where nblaunch can't be imported (%s)" % (python, error))
else:
    main({silence_s})
"""


def relay_command() -> list[str]:
    """It runs this notebook's own interpreter where the machine has it at the same path, and otherwise python3."""
    code = _BOOTSTRAP.format(package_folder=library_path()[-1], greeting=GREETING.decode(), silence_s=link_timeout_s())
    chosen = os.environ.get(PYTHON_VARIABLE)
    script = 'exec "$1" -c "$2"' if chosen else 'test -x "$1" || set -- python3 "$2"; exec "$1" -c "$2"'
    return ["sh", "-c", script, "nblaunch", chosen or sys.executable, f"exec(bytes.fromhex('{code.encode().hex()}'))"]


def ssh_command(host: str) -> list[str]:
    # There is no terminal for ssh to ask for a password on, or about an unknown host key.
    return ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", "--", host, shlex.join(relay_command())]


class Connection:
    def __init__(self, name: str, command: list[str], is_tunnel: bool = True) -> None:
        self.name = name
        self._errors = anonymous_file()
        self._lock = threading.Lock()
        arguments = name, command, is_tunnel
        self._channel, self._bridge = start_interpreter(
            "nblaunch.remote.bridge", library_path(), dict(os.environ), self._errors, *arguments
        )
        self._own = Supervisor(self._channel, self._errors, is_local=False)

    def has_spoken(self, timeout_s: float) -> bool:
        return self._channel.readable(timeout_s)

    def first_line(self) -> str:
        try:
            self._channel.readable(None)
            return str(self._channel.receive())
        except EOFError:
            raise LaunchError(f"Couldn't start on {self.name}: {self.last_words()}") from None

    def last_words(self) -> str:
        return self._own.last_words()

    def open(self, request: object) -> Supervisor:
        near, far = Channel.pair()
        with self._lock, contextlib.closing(far):
            self._channel.send(far)
        near.send(request)
        return Supervisor(near, io.FileIO(os.dup(self._errors.fileno())), is_local=False)

    @property
    def is_lost(self) -> bool:
        return self._bridge.poll() is not None

    def hang_up(self) -> None:
        self._channel.close()

    def close(self) -> None:
        self.hang_up()
        self._bridge.wait()
        self._errors.close()


def ask_all(connections: list[Connection], request: object) -> list[Any]:
    with contextlib.ExitStack() as stack:
        streams = [connection.open(request) for connection in connections]
        for stream in streams:
            stack.callback(stream.close)
        return [_answer(stream, connection) for stream, connection in zip(streams, connections, strict=True)]


def _answer(stream: Supervisor, connection: Connection) -> Any:
    with contextlib.suppress(EOFError):
        answer = stream.channel.receive()
        if not (isinstance(answer, list) and answer and isinstance(answer[0], tuple)):
            return answer
        raise LaunchError(f"On {connection.name}: {answer[0][1].reason}\n{connection.last_words()}".strip())
    raise LaunchError(f"Lost contact with {connection.name}.\n{connection.last_words()}".strip())
