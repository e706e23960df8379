"""The live panel: delay, traffic, floods, and what it costs the training."""

import json
import re
import statistics
import time

from benchmarks.kernels import kernel


def delay():
    cell = "%%distributed 2\nfor _ in range(40):\n    time.sleep(0.137); nblaunch.log(loss=1); print(f'at {time.time():.3f};')"
    with kernel() as notebook:
        running, delays = notebook.start(cell), {}

        def note_arrivals():
            for stamp in re.findall(r"at ([\d.]+);", str(running.messages[-1:])):
                delays.setdefault(stamp, time.time() - float(stamp))
            return running.seconds

        running.until(note_arrivals)
    yield f"from print() to the front end: median {statistics.median(delays.values()) * 1000:.0f} ms, worst {max(delays.values()) * 1000:.0f} ms"


def flood():
    cell = "%%distributed 2\nfor n in range(1_000_000): print('rank', rank, 'line', n, 'x' * 40)"
    with kernel("%%distributed 2\ntime.sleep(1)") as notebook:
        before = notebook.process.memory_info().rss
        running = notebook.run(cell)
        growth = (notebook.process.memory_info().rss - before) / 2**20
        live = [content for kind, content in running.messages if kind in ("comm_msg", "comm_open")]
        assert notebook.get("nblaunch.last_run().logs(1).count('\\n')") == 1_000_000
    rates = f"{len(live) / running.seconds:.0f} updates and {len(json.dumps(live)) / running.seconds / 1000:.0f} KB a second"
    yield f"2 million lines in {running.seconds:.1f} s, none lost; {rates}; the kernel grew by {growth:.0f} MiB"


TRAINING = """
import os, time, torch, torch.distributed as dist, tqdm
def train():
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))))
    optimizer, x, started = torch.optim.AdamW(net.parameters()), torch.randn(512, 256), time.perf_counter()
    for step in tqdm.trange(400):
        optimizer.zero_grad(); net(x).square().mean().backward(); optimizer.step()
        step % 10 or print("step", step)
    with open("seconds", "w") as file: file.write(str(time.perf_counter() - started))
"""


def steady():
    """One rank, so that on two cores the display has one to itself, as it does beside GPUs."""
    ways = {
        "with the panel": "notebook_launcher(train, 1);",
        "torchrun": "!{sys.executable} -m torch.distributed.run job.py >/dev/null 2>&1",
    }
    with kernel(TRAINING) as notebook:
        (notebook.folder / "job.py").write_text(TRAINING + "train()")
        times = {name: [] for name in ways}
        for name, cell in [*ways.items()] * 15:
            notebook.run(cell)
            times[name].append(float((notebook.folder / "seconds").read_text()))
    yield "400 steps: " + "; ".join(
        f"{name} {statistics.median(runs):.2f} s (from {min(runs):.2f} to {max(runs):.2f})"
        for name, runs in times.items()
    )


BENCHMARKS = {each.__name__: each for each in (delay, flood, steady)}
