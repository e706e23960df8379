import contextlib
import statistics
import tempfile
import time

import psutil

from tests.conftest import IMPORTS
from tests.jupyter import Notebook

READING_S = 4


@contextlib.contextmanager
def kernel(*cells, extension=True):
    """A real kernel that has run these cells, after the pause of someone reading the next one."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Notebook(folder, GLOO_SOCKET_IFNAME="lo")) as notebook,
    ):
        notebook.run(IMPORTS if extension else IMPORTS.partition("import nblaunch")[0])
        for cell in ("%load_ext nblaunch" if extension else "pass", *cells):
            notebook.run(cell)
        time.sleep(READING_S)
        yield notebook
        for process in () if extension else notebook.helpers():  # ipyparallel's would outlive the kernel
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def median_ms(notebook, cell, repeats):
    """From sending the cell until the kernel is idle."""
    times = []
    for _ in range(repeats):
        times.append(notebook.run(cell).seconds * 1000)
        time.sleep(0.5 if times[-1] < 1500 else READING_S)
    return statistics.median(times)
