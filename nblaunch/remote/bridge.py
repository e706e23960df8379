"""The near end of a tunnel: a small process that runs ssh or srun for the notebook.

A busy kernel can't keep up a heartbeat, and a killed one can't end what it started. This does both.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from nblaunch import events
from nblaunch.channel import Channel
from nblaunch.remote.tunnel import GREETING, Tunnel, link_timeout_s

_EXIT_PATIENCE_S = 3


def _end(child: subprocess.Popen[bytes], by_closing: bool) -> NoReturn:
    """With end-of-file the far side cleans up by itself. SIGTERM has Slurm cancel a step or a request."""
    assert child.stdin
    if by_closing:
        os.close(child.stdin.fileno())
    for escalate in (child.terminate, child.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_PATIENCE_S if by_closing else 0)
        by_closing = True
        escalate()
    os._exit(0)


def main(descriptor: int, name: str, command: list[str], is_tunnel: bool) -> NoReturn:
    """Sends the notebook what follows the greeting. Unless `is_tunnel`, the command is then only kept alive."""
    notebook = Channel(descriptor)
    try:
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    except OSError as error:
        sys.exit(f"{command[0]} couldn't be run: {error.strerror}.")
    assert child.stdin and child.stdout
    tunnel, greeted = Tunnel(child.stdout, child.stdin, lambda _: None), threading.Event()
    threading.Thread(target=_serve, args=(notebook, tunnel, lambda: _end(child, greeted.is_set())), daemon=True).start()
    if not any(line.endswith(GREETING) for line in child.stdout):
        child.wait()
        os._exit(1)
    greeted.set()
    notebook.send(child.stdout.readline().decode().strip())
    if is_tunnel:
        tunnel.run(
            link_timeout_s(), lambda: [(None, events.Broke(f"Lost contact with {name}.")), (None, events.Closed())]
        )
    else:
        child.wait()
    child.terminate()
    os._exit(0)


def _serve(notebook: Channel, tunnel: Tunnel, end: Callable[[], NoReturn]) -> None:
    with contextlib.suppress(EOFError):
        for stream in itertools.count():
            tunnel.attach(stream, notebook.receive())
    end()
