"""Real sshd and Slurm, on hosts in network namespaces."""

import pytest

from tests.cluster import NODES, Cluster
from tests.conftest import check_for_leaks, prepare
from tests.jupyter import PYTHON, Notebook, wait_until
from tests.test_cli import command  # noqa: F401

pytestmark = pytest.mark.cluster

WAYS = {"ssh": "--hosts node1,node2", "slurm": "--slurm '--nodes=2 --partition=main'"}
DDP = """
import socket
net = nblaunch.prepare(model)
optimizer = torch.optim.SGD(net.parameters(), lr=0.25)
for _ in range(30):
    optimizer.zero_grad(); (net(torch.ones(1) + 0 * rank) - 2 * rank).square().sum().backward(); optimizer.step()
print("hello from", socket.gethostname())
seen = socket.gethostname(), local_rank, nblaunch.all_reduce(rank), os.environ["MINE"], os.environ.get("CUDA_HOME"), float(big.sum())
"""
BUSY = "\nprogress = 5\nnblaunch.barrier(); Path(f'busy{rank}').touch()\nwhile True: dist.barrier(); time.sleep(0.1)"


@pytest.fixture(scope="module")
def cluster():
    hosts = Cluster()
    try:
        hosts.start()
        yield hosts
    finally:
        hosts.stop()


def nothing_is_left(cluster):
    return not any(cluster.processes(node, "python") for node in NODES) and not cluster.run("head", "squeue -h")


@pytest.fixture
def nb(cluster, tmp_path):
    notebook = prepare(Notebook(tmp_path, cluster.on("head", tmp_path), **cluster.variables))
    try:
        yield notebook
        if notebook.process.status() != "zombie":
            check_for_leaks(notebook)
        wait_until(lambda: nothing_is_left(cluster), 60)
    finally:
        notebook.close()


@pytest.mark.parametrize("way", WAYS)
def test_a_cell_trains_across_both_hosts(nb, way):
    nb.run(
        "model, big = nn.Linear(1, 1, bias=False), np.ones(5_000_000)\nos.environ.update(MINE='set', CUDA_HOME='/only/here')"
    )
    cell = nb.run(f"%%distributed 2 {WAYS[way]} --gather seen{DDP}")
    assert nb.get("round(model.weight.item(), 3)") == 3 and "[ranks 2-3] hello from node2" in cell.text
    assert [each[:4] + each[5:] for each in nb.get("seen")] == [
        (node, local, 6, "set", 5e6) for node in NODES for local in (0, 1)
    ]
    assert way == "slurm" or nb.get("seen[0][4]") != "/only/here"  # Slurm itself exports the caller's variables


def test_folds_spread_and_kept_ranks_recover(nb):
    nb.run("""
        import socket
        def fit(k):
            Path(socket.gethostname()).touch()
            while not (os.path.exists("node1") and os.path.exists("node2")): time.sleep(0.02)
            return k, socket.gethostname()
        results = nblaunch.run_folds(fit, 5, hosts=["node1", "node2"], num_workers=2)
    """)
    assert nb.get("[k for k, _ in results], {host for _, host in results}") == ([0, 1, 2, 3, 4], set(NODES))
    nb.run("%%distributed --hosts node1,node2 --keep\nmine = 10 + rank")
    assert "rank 1 raised ZeroDivisionError" in nb.fail("%%distributed\n1 / (1 - rank)\ndist.barrier()").error
    nb.run("%%distributed\ntotal = torch.tensor(mine); dist.all_reduce(total)")
    nb.run("%distributed stop")
    assert nb.get("total.item()") == 21


def test_what_is_wrong_over_there_is_named_before_the_run(nb, tmp_path):
    assert "Host key verification failed" in nb.fail("notebook_launcher(print, hosts=['node1', 'stranger'])").error
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "only_here.py").touch()
    (tmp_path / "helpers.py").touch()
    nb.run("sys.path.append(os.path.abspath('site-packages'))\nimport only_here, helpers\nos.remove('helpers.py')")
    error = nb.fail("notebook_launcher(lambda: (only_here, helpers), hosts='node2')").error
    assert "On node2, the package only_here isn't installed" in error and "your module helpers isn't" in error
    nb.run("os.environ['NBLAUNCH_REMOTE_PYTHON'] = 'false'")
    assert "Couldn't start on node1" in nb.fail("notebook_launcher(print, hosts='node1')").error
    nb.run(
        f"Path('bare').write_text('#!/bin/sh\\nexec {PYTHON} -S \"$@\"'); os.chmod('bare', 0o755)\nos.environ['NBLAUNCH_REMOTE_PYTHON'] = os.path.abspath('bare')"
    )
    assert "where nblaunch can't be imported" in nb.fail("notebook_launcher(print, hosts='node1')").error


@pytest.mark.parametrize("fault", ["killed host", "cut link"])
def test_losing_a_host_ends_every_rank_and_keeps_rank_zeros_progress(nb, cluster, fault):
    cell = nb.start(f"%%distributed {WAYS['ssh']}{BUSY}").until(lambda: nb.exists("busy0", "busy1"))
    try:
        cluster.kill("node2", "python") if fault == "killed host" else cluster.run("head", "ip link set node2 down")
        assert "Lost contact with node2" in cell.finish().error
        wait_until(lambda: nothing_is_left(cluster), 60)
    finally:
        cluster.run("head", "ip link set node2 up")
    assert nb.get("progress") == 5


@pytest.mark.parametrize("way", WAYS)
def test_a_killed_kernel_ends_every_rank_and_the_allocation(nb, way):
    nb.start(f"%%distributed {WAYS[way]}{BUSY}").until(lambda: nb.exists("busy0", "busy1"))
    nb.process.kill()
    wait_until(lambda: nb.process.status() == "zombie")


def test_a_queued_request_is_shown_and_can_be_interrupted(nb, cluster):
    cell = nb.start("notebook_launcher(print, slurm='--nodes=2 --begin=now+1hour')").until(
        lambda: cluster.run("head", "squeue -h")
    )
    cell.until(lambda: "queued" in cell.text)
    nb.interrupt()
    assert cell.finish().error_name == "KeyboardInterrupt"


@pytest.mark.parametrize("starter", [["srun", "--nodes=2", "--ntasks-per-node=1"], ["salloc", "--nodes=2"]])
def test_the_command_line_inside_slurm(cluster, command, tmp_path, starter):  # noqa: F811
    job = command(
        "run", "--slurm", "-n", 1, "job.py", prefix=[*cluster.on("head", tmp_path), *starter], **cluster.variables
    )
    assert "[rank 1] sum 3 0 2" in job.output()


def test_commands_meet_by_a_shared_folder_despite_an_earlier_job(cluster, command, tmp_path):  # noqa: F811
    flags = ["run", "-n", 1, "--nnodes", 2, "--rdzv-dir", "meet"]
    for order in (NODES, NODES[::-1]):
        second, first = (
            command(*flags, "--node-rank", node, "job.py", prefix=cluster.on(order[node], tmp_path)) for node in (1, 0)
        )
        assert "[rank 1] sum 3" in second.output() and "[rank 0] sum 3" in first.output()
