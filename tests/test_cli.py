"""The command line, and commands that join into one job over loopback."""

import os
import signal
import socket
import subprocess
import uuid

import pytest

from tests.jupyter import PYTHON, TAG, tagged_processes, wait_until

SCRIPT = """
import os, signal, sys, time, pathlib, torch, torch.distributed as dist, nblaunch, sibling
def main():
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    with nblaunch.lock():
        seeds = nblaunch.gather
    print("sum", total.item(), os.environ["LOCAL_RANK"], len(set(seeds(torch.rand(1).item()))), sys.argv[1:])
def indexed(index):
    print("index", index)
def fail():
    dist.barrier()
    nblaunch.rank() == 1 and sys.exit(37)
    time.sleep(999)
def wait():
    signal.signal(signal.SIGTERM, lambda *_: (print("saved at SIGTERM"), sys.exit(0)))
    try:
        pathlib.Path(f"up{nblaunch.rank()}").touch()
        time.sleep(999)
    except KeyboardInterrupt:
        print("saved at SIGINT")
if __name__ == "__main__":
    main()
"""


class Command:
    def __init__(self, folder, words, tag, prefix=(), **variables):
        self._log = folder / f"{uuid.uuid4().hex}.log"
        with open(self._log, "w") as log:
            argv = [*prefix, PYTHON, "-m", "nblaunch", *map(str, words)]
            self.process = subprocess.Popen(
                argv,
                cwd=folder,
                stdout=log,
                stderr=log,
                stdin=subprocess.DEVNULL,
                env={**os.environ, TAG: tag, **variables},
            )

    def output(self, code=0):
        assert self.process.wait(120) == code, self._log.read_text()
        return self._log.read_text()


@pytest.fixture
def command(tmp_path):
    (tmp_path / "my code").mkdir()
    for name, text in {
        "my code/train.py": SCRIPT,
        "my code/sibling.py": "",
        "job.py": SCRIPT,
        "sibling.py": "",
    }.items():
        (tmp_path / name).write_text(text)
    tag = uuid.uuid4().hex
    yield lambda *words, **options: Command(tmp_path, words, tag, **options)
    try:
        wait_until(lambda: not tagged_processes(tag))
    finally:
        for process in tagged_processes(tag):
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize(
    "words",
    [
        ["--standalone", "--nproc_per_node=2", "--nnodes", "1", "my code/train.py"],
        ["-n", "2", "--cpu", "-m", "job"],
        ["-n2", "--main_training_function", "main", "my code/train.py"],
    ],
)
def test_a_script_gets_its_arguments_untouched(command, words):
    assert (
        "[rank 1] sum 3 1 2 ['--Tpu_x', '$(a); b', '--']" in command("run", *words, "--Tpu_x", "$(a); b", "--").output()
    )


def test_a_function_gets_its_index_and_exit_codes_tell_the_truth(command):
    indexed, failing = (command("run", "-n", 2, "--function", name, "job.py") for name in ("indexed", "fail"))
    assert "[rank 1] index 1" in indexed.output() and "sys.exit(37)" in failing.output(37)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "--tee", "3", "job.py"], "doesn't support '--tee'"),
        (["run", "--nnodes=1:4", "job.py"], "num_nodes"),
        (["run", "missing.py"], "no script 'missing.py'"),
        (["run", "--tpu", "job.py"], "torch_xla"),
        (["run", "--hosts=-oProxyCommand=x", "job.py"], "names that you give to ssh"),
        (["run", "-n", "2"], "Name a script"),
        (["fly"], "usage:"),
    ],
)
def test_bad_commands(command, words, cause):
    assert cause in command(*words).output(2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_ranks(command, tmp_path, number):
    running = command("run", "-n", 2, "--function", "wait", "job.py")
    wait_until(lambda: len(list(tmp_path.glob("up?"))) == 2, 90)
    running.process.send_signal(number)
    assert running.output(128 + number).count(f"saved at {number.name}") == 2


def test_doctor(command):
    report = command("doctor", "--cpu").output()
    assert "1 rank on CPU (gloo, forkserver)" in report and "16 MiB among 2 ranks" in report


def test_nodes_of_different_sizes_meet_by_address_in_any_order(command):
    flags = ["--nnodes", 2, "--master_addr", "localhost", "--master_port", free_port()]
    second, first = (command("run", "-n", 2 - node, *flags, "--node_rank", node, "job.py") for node in (1, 0))
    assert "[rank 2] sum 6 0 3" in second.output() and "[rank 1] sum 6 1 3" in first.output()


def test_c10d_numbers_the_nodes_and_a_failure_on_one_ends_the_other(command):
    flags = [
        "--nnodes",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"127.0.0.1:{free_port()}",
        "--function",
        "fail",
    ]
    both = [command("run", "-n", 1, *flags, "job.py") for _ in range(2)]
    both.sort(key=lambda each: each.process.wait(120))
    assert "Node 1 failed: rank 1 raised SystemExit: 37" in both[0].output(1) and "sys.exit(37)" in both[1].output(37)


def test_a_node_that_never_comes_is_named(command):
    alone = command("run", "--nnodes", 3, "--master-port", free_port(), "--rdzv-conf", "timeout=1", "job.py")
    assert "nodes 1-2 didn't come within 1 s" in alone.output(1)


def test_two_notebooks_join_with_accelerates_keywords(nb, new_notebook):
    other, port = new_notebook(), free_port()
    code = "out = notebook_launcher(lambda: nblaunch.all_reduce(nblaunch.rank()), (), 2, use_port={!r}, num_nodes=2, node_rank={})"
    started = other.start(code.format(str(port), 1))
    nb.run(code.format(str(port), 0))
    assert started.finish().error is None
    assert (nb.get("out"), other.get("out")) == ([6, 6, None, None], [None, None, 6, 6])
