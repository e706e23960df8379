import contextlib
import os
from pathlib import Path

import pytest

from tests.jupyter import Notebook, wait_until

IMPORTS = """
import os, sys, time, signal, threading
from pathlib import Path
import numpy as np, torch, torch.distributed as dist
from torch import nn
import nblaunch
from nblaunch import notebook_launcher
"""

FOOTPRINT = """(
    [thread.name for thread in threading.enumerate() if "nblaunch" in thread.name],
    repr(signal.getsignal(signal.SIGINT)),
    [name for name in ("RANK", "WORLD_SIZE", "MASTER_PORT") if name in os.environ],
)"""


def prepare(notebook):
    notebook.run("%load_ext nblaunch" + IMPORTS)
    return notebook


def open_files(pid):
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # IPython's history thread opens and closes its own
            yield os.readlink(descriptor)


def check_for_leaks(notebook):
    """Only the fork server may be left, and the file that takes its errors."""
    notebook.run(IMPORTS + "import gc, nblaunch.run.spare\nnblaunch.run.spare.spare.forget()\ngc.collect()")
    wait_until(lambda: len(notebook.helpers()) <= 1)
    threads, handler, variables = notebook.get(FOOTPRINT)
    files = [target for target in open_files(notebook.process.pid) if "nblaunch" in target]
    assert len(files) <= 1 and not threads and not variables, (files, threads, variables)
    assert "default_int_handler" in handler


@pytest.fixture
def new_notebook(tmp_path):
    """Starts kernels of the test's own, for tests that change a kernel for good."""
    opened = []

    def start(**variables):
        opened.append(Notebook(tmp_path, **variables))
        return prepare(opened[-1])

    yield start
    for notebook in opened:
        try:
            if notebook.process.is_running() and notebook.process.status() != "zombie":
                check_for_leaks(notebook)
        finally:
            notebook.close()


@pytest.fixture(scope="module")
def shared_notebook(request, tmp_path_factory):
    kernels, variables = [], getattr(request.module, "KERNEL_VARIABLES", {})

    def current(replace=False):
        if replace:
            kernels.pop().close()
        elif not kernels:
            kernels.append(prepare(Notebook(tmp_path_factory.mktemp("kernel"), **variables)))
        return kernels and kernels[0]

    yield current
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def nb(shared_notebook, tmp_path):
    """A kernel with an empty namespace and folder. Starting one takes seconds, so a module's tests share it."""
    notebook = shared_notebook()
    notebook.folder = tmp_path
    notebook.run(
        f"%reset -f\ndel get_ipython().history_manager.input_hist_parsed[1:]\nimport os\nos.chdir({str(tmp_path)!r})"
    )
    # From Python 3.14 on, a plain cell's loader workers need this to find its classes.
    notebook.run(IMPORTS + "torch.multiprocessing.set_start_method('fork', force=True)")
    yield notebook
    try:
        notebook.start("pass").finish(10)
        check_for_leaks(notebook)
    except BaseException:
        shared_notebook(replace=True)
        raise
