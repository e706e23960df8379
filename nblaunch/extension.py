"""`%load_ext nblaunch`. Nothing here waits for torch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
from importlib import import_module
from typing import Any

from nblaunch.errors import OptionError
from nblaunch.flags import MAGIC_PARSER
from nblaunch.modules import running_shell
from nblaunch.run.servers import server
from nblaunch.run.spare import spare
from nblaunch.shipping.reloads import loaded_versions


def distributed(line: str, cell: str | None = None) -> Any:
    """Run this cell on every GPU or TPU core, or on N ranks.

    The cell sees the notebook's variables, and also `rank`, `local_rank`, `world_size` and `device`.
    Afterwards the notebook holds what rank 0 holds.

    `%distributed status` shows kept ranks, and `%distributed stop [--discard]` ends them.
    `%distributed clear-setup` forgets the `--setup` cells. `%distributed doctor` checks this machine.
    """
    if {"--help", "-h"}.intersection(line.split()):
        print(inspect.getdoc(distributed))
        return None
    from nblaunch import magic

    try:
        return magic.run_command(line) if cell is None else magic.run_cell(running_shell(), line, cell)
    except SyntaxError as error:
        raise error.with_traceback(None) from None


distributed.__doc__ = f"{inspect.getdoc(distributed)}\n\n{MAGIC_PARSER.format_help()}"


def _misplaced(_: str) -> None:
    """IPython takes `%%distributed` further down a cell for a line magic of this name."""
    raise OptionError("%%distributed must be the first line of its cell. Move the code above it to a cell of its own.")


def _put_the_magic_first(lines: list[str]) -> list[str]:
    """IPython would miss it under a comment, or in capitals. The code keeps its line numbers."""
    code = [index for index, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")]
    found = re.match(r"(?is)%%distributed\b(.*)", lines[code[0]]) if code else None
    if not found:
        return lines
    if len(code) == 1 and re.match(r"(?i)\s+(status|stop|clear-setup|doctor|--help|-h)\b", found[1]):
        return [f"%distributed{found[1]}"]
    return [f"%%distributed{found[1]}", *lines[: code[0]], *lines[code[0] + 1 :]]


def _get_ready(*_: object) -> None:
    """After each cell, prepare for the next launch while the user reads on."""
    loaded_versions()  # notes the files of the modules that the cell imported
    if "torch" in sys.modules:
        _load_the_rest_when_idle()
    with contextlib.suppress(OSError, OptionError):  # a deleted folder or too many open files; a launch will say so
        spare.refresh(running_shell().user_ns)


@functools.cache
def _load_the_rest_when_idle() -> None:
    import asyncio

    with contextlib.suppress(RuntimeError):  # a terminal has no loop, and its first launch does the loading
        asyncio.get_running_loop().call_soon(_load_the_rest)


def _load_the_rest() -> None:
    for way_in in ("nblaunch.launcher", "nblaunch.magic"):
        import_module(way_in)
    if _get_ready in running_shell().events.callbacks["post_run_cell"]:  # the same cell may have unloaded us
        import_module("nblaunch.launch").expect_a_first_launch()
        _get_ready()


def load_ipython_extension(shell: Any) -> None:
    shell.register_magic_function(distributed, "line_cell")
    shell.register_magic_function(_misplaced, "line", "%distributed")
    shell.input_transformers_cleanup.append(_put_the_magic_first)
    shell.user_ns.setdefault("nblaunch", sys.modules["nblaunch"])
    shell.events.register("post_run_cell", _get_ready)
    _get_ready()


def unload_ipython_extension(shell: Any) -> None:
    if (kept := sys.modules.get("nblaunch.kept_ranks")) and kept.are_up():  # this may be half of a reload
        print("nblaunch: The kept ranks stay up until `%distributed stop`.", file=sys.stderr)
    for kind, name in (("line", "distributed"), ("cell", "distributed"), ("line", "%distributed")):
        shell.magics_manager.magics[kind].pop(name, None)
    with contextlib.suppress(ValueError):
        shell.input_transformers_cleanup.remove(_put_the_magic_first)
        shell.events.unregister("post_run_cell", _get_ready)
    spare.forget()
    server.stop()
