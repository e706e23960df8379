"""How soon a failure shows, and whether a long run of them leaves anything wrong."""

import random
import time

from benchmarks.kernels import kernel
from tests.conftest import check_for_leaks
from tests.jupyter import wait_until
from tests.test_failures import FAULTS, TABLE, check_fault, start_busy


def error():
    cell = "%%distributed 2\nif rank:\n    Path('at').write_text(str(time.time())); 1 / 0\ntime.sleep(99)"
    with kernel() as notebook:
        notebook.fail(cell)
        yield f"the traceback is on screen {time.time() - float((notebook.folder / 'at').read_text()):.2f} s after the error"


def killed():
    with kernel() as notebook:
        start_busy(notebook)
        notebook.process.kill()
        killed_at = time.monotonic()
        wait_until(lambda: not notebook.helpers())
        yield f"everything is gone {time.monotonic() - killed_at:.2f} s after the kernel"


def soak():
    chance = random.Random(1)
    with kernel(FAULTS) as notebook:
        for _ in range(1000):
            size = chance.randint(1, 4)
            check_fault(notebook, *chance.choice(TABLE), chance.randrange(size), size)
        check_for_leaks(notebook)
    yield "1,000 launches with random faults: no hang, no wrong culprit, no leak"


BENCHMARKS = {each.__name__: each for each in (error, killed, soak)}
