"""Large inputs, each beside one a tenth of its size."""

import statistics

import psutil

from benchmarks.kernels import kernel, median_ms

GIB = 2**30


def with_memory(notebook, cell):
    """Seconds, and the most memory that the machine lost meanwhile, in GiB."""
    free = [psutil.virtual_memory().available]
    running = notebook.start(cell)
    running.until(lambda: free.append(psutil.virtual_memory().available) or running.seconds, 600)
    assert running.error is None, running.error
    return running.seconds, (free[0] - min(free)) / GIB


def by_size(setup, cell, sizes):
    with kernel("notebook_launcher(print, 2)") as notebook:
        for size in sizes:
            notebook.run(setup.replace("SIZE", str(size)))
            seconds, memory = with_memory(notebook, cell.replace("SIZE", str(size)))
            yield f"{size:,}: {seconds:.2f} s, {memory:.2f} GiB"


def arrays():
    yield from by_size("X = None; X = np.ones(SIZE * 2**28, 'f4')", "%%distributed 4\nX.sum(); dist.barrier()", (1, 10))


def tensors():
    yield from by_size("X = torch.ones(SIZE * 2**28)", "%%distributed 4\nX.sum(); dist.barrier()", (1,))


def objects():
    setup = "import dataclasses\n@dataclasses.dataclass\nclass Row:\n    n: int\n    text: str\nrows = [Row(n, str(n)) for n in range(SIZE)]"
    yield from by_size(setup, "%%distributed 2\nrows[-1].n = 0", (100_000, 1_000_000))


def frame():
    setup = "import pandas as pd\ndf = pd.DataFrame({'text': pd.Series([f'row {n}' for n in range(SIZE)], dtype=object)})\n!sleep 4"
    yield from by_size(setup, "%%distributed 2\ndf['length'] = df.text.str.len()", (100_000, 1_000_000))


def model():
    setup = "model = nn.Sequential(*(nn.Linear(500, 500) for _ in range(SIZE)))  # 1 MB each"
    yield from by_size(setup, "%%distributed 2\nfor weight in model.parameters(): weight.data += 1", (100, 1000))


def ranks():
    yield from by_size("pass", "%%distributed SIZE\ndist.barrier()", (6, 64))


def many_folds():
    with kernel() as notebook:
        for count in (100, 1000):
            before = notebook.process.memory_info().rss, notebook.process.num_fds()
            seconds, _ = with_memory(notebook, f"nblaunch.run_folds(print, {count});")
            growth = (notebook.process.memory_info().rss - before[0]) / 2**20
            yield f"{count:,}: {seconds:.1f} s; the kernel grew by {growth:.0f} MiB and {notebook.process.num_fds() - before[1]} descriptors"


def busy_folds():
    with kernel("def fold(_): return time.time(), time.sleep(1), time.time()") as notebook:
        notebook.run("spans = nblaunch.run_folds(fold, 20, num_workers=2)")
        share = notebook.get(
            "sum(b - a for a, _, b in spans) / 2 / (max(s[2] for s in spans) - min(s[0] for s in spans))"
        )
        yield f"places are {share:.1%} busy over 20 folds of 1 s"


def crowded():
    setup = "import transformers, lightning\nfrom transformers import BertModel\nglobals().update({f'v{n}': [n] for n in range(1000)})\n!sleep 10"
    with kernel(setup) as notebook:
        yield f"a cell on 2 ranks: {median_ms(notebook, '%%distributed 2' + chr(10) + 'dist.barrier()', 9):.0f} ms"
        yield f"a function on 2 ranks: {median_ms(notebook, 'notebook_launcher(dist.barrier, 2)', 9):.0f} ms"
        yield f"two folds: {median_ms(notebook, 'nblaunch.run_folds(abs, 2)', 5):.0f} ms"


def unforeseen():
    """Each follows a launch of another size, so the ranks that were started ahead are of no use."""
    times = []
    with kernel() as notebook:
        for _ in range(9):
            median_ms(notebook, "%%distributed 1\npass", 1)
            times.append(median_ms(notebook, "%%distributed 2\ndist.all_reduce(torch.ones(1))", 1))
    yield f"a cell on 2 ranks: {statistics.median(times):.0f} ms"


def sharded():
    cell = "%%distributed 2\nnblaunch.prepare(model, shard='fsdp')(torch.ones(8)).sum().backward()"
    with kernel("model = nn.Linear(8, 8)") as notebook:
        yield f"the first cell {median_ms(notebook, cell, 1):,.0f} ms, later ones {median_ms(notebook, cell, 7):,.0f} ms"


def xla():
    with kernel() as notebook:
        if not notebook.get("__import__('importlib.util').util.find_spec('torch_xla') is not None"):
            yield "skipped: set KERNEL_PYTHON to an interpreter that has torch_xla"
            return
        notebook.run("os.environ['PJRT_DEVICE'] = 'CPU'\nimport torch_xla\n!sleep 8")
        cell = "%%distributed --tpu 8\ntorch.ones(1, device=device).item()"
        yield f"8 replicas on the CPU runtime: {median_ms(notebook, cell, 5):,.0f} ms"


BENCHMARKS = {
    each.__name__: each
    for each in (
        arrays,
        tensors,
        objects,
        frame,
        model,
        ranks,
        many_folds,
        busy_folds,
        crowded,
        unforeseen,
        sharded,
        xla,
    )
}
