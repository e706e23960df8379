"""The main job, through the function, the magic and a plain script."""

import subprocess
import textwrap
import uuid

import psutil
import pytest

from tests.jupyter import PYTHON, TAG, tagged_processes, wait_until

SUM = """
def total(extra=0):
    value = torch.tensor([nblaunch.rank() + 1.0])
    dist.all_reduce(value)
    return value.item() + extra
"""


@pytest.mark.parametrize("size", [1, 3, 8])
def test_every_rank_answers(nb, size):
    nb.run(SUM)
    assert nb.get(f"notebook_launcher(total, {size})") == [size * (size + 1) / 2] * size


@pytest.mark.parametrize("method", ["forkserver", "spawn", "fork"])
def test_start_methods_after_the_kernel_used_threads(nb, method):
    if method == "fork" and "libomp" in nb.get(
        "[each['prefix'] for each in __import__('threadpoolctl').threadpool_info()]"
    ):
        pytest.skip("conda's torch has LLVM's OpenMP, which crashes in such a fork")
    nb.run("""
        def multiply():
            torch.set_num_threads(2)
            return (torch.ones(700, 700) @ torch.ones(700, 700)).exp2().isinf().sum().item()
        multiply()
        vars(sys)["kernel_only"] = 1
    """)
    nb.run(
        f"%%distributed 2 --start-method {method} --gather seen\nprint('hi')\nseen = multiply(), hasattr(sys, 'kernel_only')"
    )
    assert nb.get("seen, nblaunch.last_run().logs(1)") == ([(490_000, method == "fork")] * 2, "hi\n")


@pytest.mark.parametrize(
    "call",
    [
        "total, (10,), 2",
        "total, [10], num_processes=2",
        "total, 2, args=(10,)",
        "total, np.int64(2), kwargs={'extra': 10}",
        "function=total, args=(10,), num_processes=2, rdzv_backend='c10d', monitor_interval=1",
        "total, (10,), 2, 'no', '0', '127.0.0.1', 0, 1",
    ],
)
def test_call_forms(nb, call):
    nb.run(SUM)
    assert nb.get(f"notebook_launcher({call})") == [13, 13]


@pytest.mark.parametrize("name", ["rank", "local_rank", "index", "i", "_", "gpu", "gpu_id"])
def test_a_spawn_style_function_gets_its_index(nb, name):
    assert nb.get(f"notebook_launcher(lambda {name}, x: ({name}, x), 2, args=['a'])") == [(0, "a"), (1, "a")]


@pytest.mark.parametrize(
    ("code", "kind", "cause"),
    [
        ("notebook_launcher(lambda epochs: 0, 2)", "TypeError", "missing a required argument: 'epochs'"),
        ("notebook_launcher(lambda: 0, 2, args=(1,))", "TypeError", "too many positional"),
        ("notebook_launcher(print, {'lr': 1})", "TypeError", "tuple or list"),
        ("notebook_launcher(None, 2)", "TypeError", "callable"),
        ("notebook_launcher(lambda: (yield), 2)", "TypeError", "generator"),
        ("notebook_launcher(print, 2, num_processes=3)", "TypeError", "twice"),
        ("notebook_launcher(print, 0)", "OptionError", "num_processes"),
        ("notebook_launcher(print, devices=[64])", "OptionError", "GPU"),
        ("notebook_launcher(print, 8, accelerator='tpu')", "OptionError", "torch_xla"),
        ("%%distributed --fast\npass", "OptionError", "--fast"),
        ("%%distributed 2 --out nothing\nx = 1", "OptionError", "`nothing`"),
        ("%%distributed 2\nx = = 1", "SyntaxError", "line 2"),
    ],
)
def test_bad_requests_start_nothing(nb, code, kind, cause):
    nb.run("before = nblaunch.last_run()")
    cell = nb.fail(code)
    assert cell.error_name == kind and cause in cell.error
    assert nb.get("nblaunch.last_run() is before")


def test_a_rank_is_set_up_as_under_torchrun(nb):
    nb.run("""
        def look():
            import threadpoolctl
            names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR ACCELERATE_MIXED_PRECISION".split()
            pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
            return [os.environ[name] for name in names], dist.get_backend(), {torch.get_num_threads(), *pools}
    """)
    share = max(1, len(psutil.Process().cpu_affinity()) // 2)
    variables = ["1", "1", "2", "2", "127.0.0.1", "bf16"]
    assert nb.get("notebook_launcher(look, 2, accelerator='cpu', mixed_precision='bf16')[1]") == (
        variables,
        "gloo",
        {share},
    )
    assert nb.get("notebook_launcher(look, 1, accelerator='cpu', env={'OMP_NUM_THREADS': 1})[0][2]") == {1}


def test_code_that_makes_its_own_group(nb):
    nb.run(
        SUM
        + """
import datetime
from torch.distributed import init_process_group
def tutorial(rank):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="1")
    totals = []
    for options in {}, {"init_method": "tcp://localhost:1", "timeout": datetime.timedelta(seconds=50)}:
        init_process_group("nccl", rank=rank, world_size=2, **options)
        totals.append(total())
        dist.destroy_process_group()
    return totals
"""
    )
    assert nb.get("notebook_launcher(tutorial, 2)") == [[3, 3]] * 2
    alone = nb.fail("notebook_launcher(lambda: init_process_group('gloo', rank=0, world_size=1), 2)")
    assert "world_size=1" in alone.error


def test_a_chosen_port_is_used_or_refused(nb):
    nb.run("import socket\ntaken = socket.create_server(('127.0.0.1', 0))\nport = taken.getsockname()[1]")
    assert "use_port" in nb.fail("notebook_launcher(print, 2, use_port=port)").error
    nb.run("taken.close()")
    assert nb.get("notebook_launcher(lambda: int(os.environ['MASTER_PORT']), 2, use_port=port) == [port] * 2")


def test_a_cell_reads_the_notebook_and_leaves_its_names(nb):
    nb.run("n, base = 2, 20")
    cell = nb.run(
        "%%distributed -n {n}  # both\n\nt = torch.tensor(base + rank, device=device)\ndist.all_reduce(t)\nt.item() * 3"
    )
    assert nb.get("t.item(), {'rank', 'device', 'world_size'} & set(globals())") == (41, set())
    assert cell.outputs[-1]["text/plain"] == "123"
    assert "777" not in nb.run("%%distributed 1\n777;").text


def test_await_and_ipython_syntax(nb):
    cell = nb.run("""
        %%distributed 2
        import asyncio
        slept = await asyncio.sleep(0, rank + 5)
        lines = !echo shell-{rank}
        %time timed = slept + 1
    """)
    assert nb.get("slept, list(lines), timed") == (5, ["shell-0"], 6) and "Wall time" in cell.text


def test_collectives(nb):
    body = """
        me = nblaunch.rank()
        nblaunch.barrier()
        seen = (
            nblaunch.gather(Note(me)) == [Note(each) for each in range(nblaunch.world_size())],
            nblaunch.broadcast({"from": me}, src=nblaunch.world_size() - 1),
            nblaunch.all_reduce({"n": me + 1, "right": True}),
            nblaunch.all_reduce(torch.tensor([me, -me]), "max").tolist(),
            nblaunch.all_reduce(np.array([me, 4]), "mean").tolist(),
            len(nblaunch.broadcast(bytes(20_000_000))),
        )
    """
    nb.run("import dataclasses\n@dataclasses.dataclass\nclass Note:\n    n: int")
    nb.run("\n        %%distributed 3 --gather seen" + body)
    assert nb.get("seen") == [(True, {"from": 2}, {"n": 6, "right": 3}, [2, 0], [1, 4], 20_000_000)] * 3
    nb.run(body)
    assert nb.get("seen") == (True, {"from": 0}, {"n": 1, "right": 1}, [0, 0], [0, 4], 20_000_000)


def test_rank_zero_first_and_lock(nb):
    nb.run("""
        %%distributed 3 --gather found
        with nblaunch.rank_zero_first():
            found = os.path.exists("count")
            if not found:
                time.sleep(0.1)
                Path("count").write_text("0")
        for _ in range(10):
            with nblaunch.lock(), nblaunch.lock():
                count = int(Path("count").read_text())
                time.sleep(0.001)
                Path("count").write_text(str(count + 1))
    """)
    assert nb.get("found, Path('count').read_text()") == ([False, True, True], "30")


def run_script(folder, source, *command):
    (folder / "job.py").write_text(textwrap.dedent(source))
    tag = uuid.uuid4().hex
    environment = {**psutil.Process().environ(), TAG: tag}
    done = subprocess.run(
        [PYTHON, *command, "job.py"], cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    )
    wait_until(lambda: not tagged_processes(tag))
    return done


@pytest.mark.parametrize("method", ["forkserver", "spawn", "fork"])
def test_a_script_needs_no_guard_and_no_ipython(tmp_path, method):
    done = run_script(
        tmp_path,
        f"""
        import sys, nblaunch
        assert "torch" not in sys.modules
        print("top")
        def job():
            print("from", nblaunch.rank(), __file__[-6:])
            return "IPython" in sys.modules
        print(nblaunch.notebook_launcher(job, 2, start_method={method!r}), "IPython" in sys.modules)
        nblaunch.notebook_launcher(lambda: print("x") or 1 / 0, 1, log_line_prefix_template="<${{rank}}>")
        """,
    )
    assert sorted(done.stdout.splitlines()) == sorted(
        ["top", "[rank 0] from 0 job.py", "[rank 1] from 1 job.py", "[False, False] False", "<0>x"]
    )
    assert done.returncode == 1 and "LaunchError: rank 0 raised ZeroDivisionError" in done.stderr


def test_terminal_ipython(tmp_path):
    source = """
        get_ipython().run_line_magic("load_ext", "nblaunch")
        get_ipython().run_cell_magic("distributed", "2", "print('from', rank); x = 5")
        print("x is", x)
    """
    output = run_script(tmp_path, source, "-m", "IPython").stdout
    assert "[rank 1] from 1\n" in output and "x is 5\n" in output


def test_windows_is_pointed_to_wsl(tmp_path):
    done = run_script(tmp_path, "import nblaunch, sys\nsys.platform = 'win32'\nnblaunch.notebook_launcher")
    assert "WSL" in done.stderr
