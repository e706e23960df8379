"""input(), breakpoint() and post-mortem pdb in a rank, answered in the notebook."""

from __future__ import annotations

import builtins
import getpass
import io
import os
import pdb
import sys
from types import TracebackType
from typing import Any

from nblaunch import events
from nblaunch.modules import is_launcher_file
from nblaunch.ranks.collectives import NamedLock
from nblaunch.ranks.context import current


def _ask(prompt: object, secret: bool) -> str:
    context = current()
    assert context
    return str(context.link.ask(events.Prompt(str(prompt), secret)))


def _input(prompt: object = "") -> str:
    return _ask(prompt, secret=False)


def _getpass(prompt: str = "Password: ", stream: object = None) -> str:
    return _ask(prompt, secret=True)


class _Stdin(io.TextIOBase):
    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return _input() + "\n"


class _Debugger(pdb.Pdb):
    def __init__(self) -> None:
        super().__init__(nosigint=True)

    def interaction(self, *args: Any, **kwargs: Any) -> None:
        with NamedLock("debugger"):
            super().interaction(*args, **kwargs)


def _breakpoint(*_: object, **__: object) -> None:
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        _Debugger().set_trace(sys._getframe(1))


def route_prompts_to_notebook() -> None:
    builtins.input, getpass.getpass, sys.stdin, sys.breakpointhook = _input, _getpass, _Stdin(), _breakpoint


def post_mortem(error: BaseException) -> None:
    traceback: TracebackType | None = error.__traceback__
    while traceback and traceback.tb_next and is_launcher_file(traceback.tb_frame.f_code.co_filename):
        traceback = traceback.tb_next
    debugger = _Debugger()
    debugger.reset()
    debugger.interaction(None, traceback)
