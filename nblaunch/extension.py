"""`%load_ext nblaunch`. Nothing here waits for torch."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from nblaunch.flags import magic_parser
from nblaunch.modules import running_shell
from nblaunch.run.servers import server


def distributed(line: str, cell: str) -> Any:
    """Run this cell on every GPU or TPU core, or on N ranks.

    The cell sees the notebook's variables, and also `rank`, `local_rank`, `world_size` and `device`.
    Afterwards the notebook holds what rank 0 holds.
    """
    from nblaunch.magic import run_cell

    return run_cell(running_shell(), line, cell)


distributed.__doc__ = f"{distributed.__doc__}\n{magic_parser().format_help()}"


def _warm_server(*_: object) -> None:
    """Have the server import what the notebook just did, while the user reads on."""
    if sys.platform == "linux" and not os.environ.get("COLAB_TPU_ADDR"):
        server.warm(server.warmth(dict(os.environ), running_shell().user_ns))


def load_ipython_extension(shell: Any) -> None:
    shell.register_magic_function(distributed, "cell")
    shell.events.register("post_run_cell", _warm_server)
    _warm_server()


def unload_ipython_extension(shell: Any) -> None:
    shell.magics_manager.magics["cell"].pop("distributed", None)
    with contextlib.suppress(ValueError):
        shell.events.unregister("post_run_cell", _warm_server)
    server.stop()
