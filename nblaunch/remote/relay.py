"""The far end of a tunnel. It starts groups on its machine, as the notebook would."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from nblaunch import events
from nblaunch.channel import Channel
from nblaunch.errors import OptionError
from nblaunch.planning import network, obstacles
from nblaunch.planning.group import describe_group, notebook_environment
from nblaunch.planning.hardware import detect
from nblaunch.remote.messages import Facts, Inventory, Start, Survey
from nblaunch.remote.tunnel import GREETING, Tunnel
from nblaunch.remote.versions import versions
from nblaunch.run.servers import server, supervise
from nblaunch.system import usable_cores

_PLANNING_VARIABLES = ("PJRT_DEVICE", "CPU_NUM_DEVICES")


class _Relay:
    def open_stream(self, _: int) -> Channel:
        near, far = Channel.pair()
        threading.Thread(target=self._serve, args=(far,), daemon=True).start()
        return near

    def _serve(self, stream: Channel) -> None:
        with contextlib.suppress(EOFError), contextlib.closing(stream):
            request = stream.receive()
            try:
                if isinstance(request, Start):
                    self._start(request, stream)
                else:
                    stream.send(self._survey(request) if isinstance(request, Survey) else _differences(request))
            except Exception as error:
                reason = str(error) if isinstance(error, OptionError) else traceback.format_exc()
                stream.send([(None, events.Broke(reason)), (None, events.Closed())])

    def _survey(self, survey: Survey) -> Facts:
        self._notebook = survey
        os.environ.update(survey.variables)
        with contextlib.suppress(OSError):  # without the notebook's folder, it is the one that a login starts in
            os.chdir(survey.folder)
        sys.path[:0] = [entry or os.getcwd() for entry in survey.import_path if os.path.exists(entry or ".")]
        server.warm(self._warmth(dict(os.environ)))
        ssh_address = next(iter(os.environ.get("SSH_CONNECTION", "").split()[2:]), None)
        variables = {name: os.environ[name] for name in _PLANNING_VARIABLES if name in os.environ}
        return Facts(detect(), usable_cores(), list(network.interfaces()), ssh_address, variables, sys.platform)

    def _warmth(self, environment: dict[str, str]) -> Any:
        return server.warmth(environment, {})._replace(
            libraries=self._notebook.libraries, interactive=self._notebook.interactive
        )

    def _start(self, start: Start, stream: Channel) -> None:
        obstacles.refuse_obstacles(start.plan)
        group = describe_group(start.plan)._replace(
            ahead=start.ahead, attempt=start.attempt, arguments=start.arguments, interactive=self._notebook.interactive
        )
        supervisor = supervise(group, self._warmth(notebook_environment(start.plan.options)))
        with contextlib.closing(supervisor):
            commands = threading.Thread(target=_pass_on, args=(stream, supervisor.channel), daemon=True)
            commands.start()
            _pass_on(supervisor.channel, stream)
            commands.join()


def _pass_on(source: Channel, target: Channel) -> None:
    with contextlib.suppress(EOFError):
        while True:
            target.send(source.receive())
    target.finish_sending()


def _differences(inventory: Inventory) -> list[str]:
    found = [f"the package {name} isn't installed" for name in inventory.packages if not find_spec(name)]
    for name, source in inventory.own_modules.items():
        stems = (Path(entry, *name.split(".")) for entry in sys.path)
        files = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")) if file.is_file()]
        if not files:
            found.append(f"your module {name} isn't in {os.getcwd()} or on the path")
        elif source and files[0].read_text(errors="replace").split() != source.split():
            found.append(f"{files[0]} differs from the notebook's")
    return found


def main(silence_s: float) -> NoReturn:
    # From here on the streams are the tunnel's alone, whatever a library prints.
    reader, writer = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    writer.write(b"\n" + GREETING + versions().encode() + b"\n")
    writer.flush()
    Tunnel(reader, writer, _Relay().open_stream).run(silence_s)
    server.stop()
    os._exit(0)
