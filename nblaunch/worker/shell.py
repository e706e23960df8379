"""IPython in a rank, for `%magics`, `!commands`, display() and figures."""

from __future__ import annotations

import builtins
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nblaunch import events
from nblaunch.ranks.context import current

_WIDGET = "application/vnd.jupyter.widget-view+json"
_INLINE = "matplotlib_inline.backend_inline"


class _Publisher(DisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, *_: Any, **options: Any) -> None:
        shown = {kind: value for kind, value in data.items() if kind != _WIDGET}  # its model stays in the rank
        display_id = (options.get("transient") or {}).get("display_id")
        if context := current():
            context.link.tell_in_order(events.Displayed(shown, metadata or {}, display_id, bool(options.get("update"))))

    def clear_output(self, wait: bool = False) -> None:
        if context := current():
            context.link.tell_in_order(events.Cleared(wait))


class RankShell(InteractiveShell):
    """Its namespace is that of the rank that is asking, and IPython's own names stay out of it."""

    @property
    def user_ns(self) -> dict[str, Any]:
        context = current()
        return context.namespace if context else vars(self.user_module)

    @user_ns.setter
    def user_ns(self, _: dict[str, Any]) -> None:
        pass

    @property
    def user_global_ns(self) -> dict[str, Any]:
        return self.user_ns

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def init_virtualenv(self) -> None:
        pass


def start_shell() -> None:
    """The server does this once for all the ranks that it will fork."""
    if InteractiveShell.initialized() and isinstance(InteractiveShell.instance(), RankShell):
        return
    if InteractiveShell.initialized():  # the kernel's, inherited through a fork
        type(InteractiveShell.instance()).clear_instance()
    main = sys.modules["__main__"]
    shell = RankShell.instance(config=Config({"HistoryManager": {"enabled": False}}), display_pub_class=_Publisher)
    sys.modules["__main__"] = main
    del sys.ps1  # Lightning would take the rank for a prompt, and fork ranks of its own
    vars(builtins)["get_ipython"] = shell.get_ipython
    if _INLINE in sys.modules:
        sys.modules[_INLINE].configure_inline_support(shell, f"module://{_INLINE}")
    if find_spec("tqdm"):
        _draw_widget_bars_as_text()


def _draw_widget_bars_as_text() -> None:
    bar = import_module("tqdm.notebook").tqdm_notebook
    for name in [name for name, value in vars(bar).items() if callable(value) or isinstance(value, property)]:
        delattr(bar, name)


def end_cell() -> None:
    """Show the figures that the code left open."""
    InteractiveShell.instance().events.trigger("post_execute")
