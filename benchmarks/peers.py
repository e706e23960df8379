"""nblaunch beside the other ways to do the same, each in a kernel of its own."""

import functools

from benchmarks.kernels import kernel, median_ms

JOBS = """
import socket
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe: return str(probe.getsockname()[1])
def meet():
    if not dist.is_initialized(): dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
def steps(net):
    optimizer = torch.optim.AdamW(net.parameters())
    for _ in range(20):
        optimizer.zero_grad(); net(torch.randn(32, 64)).square().mean().backward(); optimizer.step()
def train():
    meet(); steps(nn.parallel.DistributedDataParallel(nn.Linear(64, 128)))
def talk():
    for line in range(1000): print("line", line)
def read():
    X.sum(); meet()
def fold(_):
    steps(nn.Linear(64, 128)); time.sleep(0.5)
"""
# These two can't run a notebook's function, so they get the all-reduce in a file.
FILE = """
Path("job.py").write_text('''
import torch, torch.distributed as dist
def main(rank=-1, size=-1, address=None):
    dist.init_process_group("gloo", address, rank=rank, world_size=size); dist.all_reduce(torch.ones(1)); dist.destroy_process_group()
if __name__ == "__main__": main()
''')
"""
TOOLS = {
    "nblaunch": "go = notebook_launcher\ndef folds(): nblaunch.run_folds(fold, 6, num_workers=2)",
    "accelerate": "import accelerate\ndef go(job, n): accelerate.notebook_launcher(job, (), n, use_port=free_port())",
    "Fabric": """
        from lightning import Fabric
        def go(job, n):
            os.environ["MASTER_PORT"] = free_port()
            Fabric(accelerator="cpu", devices=n, strategy="ddp_notebook").launch(lambda fabric: job())
    """,
    "mp.spawn": FILE
    + "import job\ndef go(_, n): torch.multiprocessing.spawn(job.main, (n, f'tcp://127.0.0.1:{free_port()}'), n)",
    "torchrun": FILE
    + "import subprocess\ndef go(_, n): subprocess.check_call([sys.executable, '-m', 'torch.distributed.run', f'--master-port={free_port()}', f'--nproc-per-node={n}', 'job.py'], stderr=subprocess.DEVNULL)",
    "joblib": "import joblib\ndef folds(): joblib.Parallel(2)(map(joblib.delayed(fold), range(6)))",
    "ipyparallel": """
        import ipyparallel
        engines = ipyparallel.Cluster(n=2).start_and_connect_sync()[:]
        engines.activate(); engines.scatter("me", range(2), flatten=True)
        engines.execute(f"import torch, torch.distributed as dist; dist.init_process_group('gloo', 'tcp://127.0.0.1:{free_port()}', rank=me, world_size=2)", block=True)
    """,
}
COMMAND = (
    FILE
    + "import subprocess\ndef go(_, n): subprocess.check_call([sys.executable, '-m', 'nblaunch', 'run', f'-n{n}', 'job.py'], stderr=subprocess.DEVNULL)"
)
FORKING = ("accelerate", "Fabric")
BODY = "\ndist.all_reduce(torch.ones(1))"


def compare(cell, peers, repeats, setup="pass", ours=None, our_setup="pass"):
    times = {}
    for tool in ("nblaunch", *peers):
        is_ours = tool == "nblaunch"
        with kernel(JOBS, TOOLS[tool], setup, our_setup if is_ours else "pass", extension=is_ours) as notebook:
            times[tool] = median_ms(
                notebook,
                ours if is_ours and ours else cell,
                repeats if tool in ("nblaunch", *FORKING, "ipyparallel") else min(3, repeats),
            )
    ratio = min(times[peer] for peer in peers) / times["nblaunch"]
    yield f"{', '.join(f'{tool} {ms:,.0f} ms' for tool, ms in times.items())}: {ratio:.2f}x"


BENCHMARKS = {
    "first": functools.partial(compare, "go(meet, 2)", FORKING, 1),
    "launch2": functools.partial(compare, "go(meet, 2)", (*FORKING, "mp.spawn", "torchrun"), 9),
    "spawn": functools.partial(compare, "go(meet, 2)", ("mp.spawn",), 3, ours="go(meet, 2, start_method='spawn')"),
    "command": functools.partial(compare, "go(meet, 2)", ("torchrun",), 3, our_setup=COMMAND),
    "launch8": functools.partial(compare, "go(meet, 8)", FORKING, 5),
    "cell": functools.partial(compare, "go(meet, 2)", FORKING, 9, ours="%%distributed 2\nmeet()"),
    "train": functools.partial(compare, "go(train, 2)", FORKING, 5),
    "print": functools.partial(compare, "go(talk, 2)", FORKING, 2),
    "data": functools.partial(compare, "go(read, 4)", FORKING, 3, setup="X = np.ones(2**28, 'f4')"),
    "kept": functools.partial(
        compare,
        "%%px" + BODY,
        ("ipyparallel",),
        21,
        ours="%%distributed" + BODY,
        our_setup="%%distributed 2 --keep\npass",
    ),
    "folds": functools.partial(compare, "folds()", ("joblib",), 1),
}
