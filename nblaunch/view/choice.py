"""Which view suits the place where the launch was made."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from importlib import import_module

import psutil

from nblaunch.modules import running_shell
from nblaunch.planning.plan import Plan
from nblaunch.view.notebook import BackgroundView, NotebookView
from nblaunch.view.text import TextView

_BATCH_RUNNER = re.compile(r"papermill|(jupyter-)?nbconvert|jupyter-execute|jupyter-run")


def choose_view(plan: Plan, background: bool) -> NotebookView | TextView:
    shell, options = running_shell(), plan.options
    if not hasattr(shell, "kernel"):
        return TextView(options.log_line_prefix_template)
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch" or _started_by_batch_runner():
        return TextView(options.log_line_prefix_template, shell)
    if plan.start_method == "fork":  # a fork in the middle of this import would inherit its locks
        import_module("nblaunch.view.panel")
    return BackgroundView(shell) if background else NotebookView(shell)


@functools.cache
def _started_by_batch_runner() -> bool:
    with contextlib.suppress(psutil.Error):
        return any(
            _BATCH_RUNNER.fullmatch(os.path.basename(word)) for word in psutil.Process(os.getppid()).cmdline()[:3]
        )
    return False
