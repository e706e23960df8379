"""What having nblaunch costs a notebook that isn't launching."""

import subprocess
import sys
import tempfile
import time
from contextlib import closing

from benchmarks.kernels import kernel
from tests.jupyter import Notebook


def loading():
    code = "import time; t = time.perf_counter(); import nblaunch; print(time.perf_counter() - t)"
    yield f"import nblaunch: {float(subprocess.check_output([sys.executable, '-c', code])) * 1000:.0f} ms"
    for before in ("pass", "import torch"):
        with tempfile.TemporaryDirectory() as folder, closing(Notebook(folder)) as notebook:
            notebook.run(before)
            yield f"%load_ext nblaunch after `{before}`: {notebook.run('%load_ext nblaunch').seconds * 1000:.0f} ms"


def idle():
    with kernel("X = np.ones(2**28, 'f4')", "notebook_launcher(lambda: X.sum(), 2)") as notebook:
        helpers = notebook.helpers()
        before = sum(sum(each.cpu_times()[:2]) for each in helpers)
        time.sleep(10)
        cpu = sum(sum(each.cpu_times()[:2]) for each in helpers) - before
        memory = sum(each.memory_full_info().pss for each in helpers) / 2**20
    yield f"{len(helpers)} helper processes: {memory:.0f} MiB together, {cpu:.2f} s of CPU in 10 s"


BENCHMARKS = {each.__name__: each for each in (loading, idle)}
