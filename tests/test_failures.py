"""Errors, deaths, hangs and interrupts. No test here depends on how long anything takes."""

import os
import random
import signal
import stat
import subprocess
import sys

import psutil
import pytest

from tests.jupyter import wait_until

FAULTS = """
import ctypes
def fault(kind):
    print("last words")
    if kind == "raise": raise ValueError("bad batch")
    if kind == "segfault": ctypes.string_at(0)
    if kind == "abort": os.abort()
    if kind == "oom": os.kill(os.getpid(), signal.SIGKILL)
    if kind == "bus": os.kill(os.getpid(), signal.SIGBUS)
    if kind == "sys.exit": sys.exit(37)
    if kind == "os._exit": os._exit(0)

class Trap:
    "Goes off on one rank, at one stage."
    def __init__(self, kind, stage, rank): vars(self).update(kind=kind, stage=stage, rank=rank)
    def spring(self, stage):
        if stage == self.stage and os.environ.get("RANK") == str(self.rank): fault(self.kind)
    def __setstate__(self, state): vars(self).update(state); self.spring("loading")
    def __getstate__(self): ran and self.spring("sending"); return vars(self)

ran = False
def job(trap):
    global ran
    trap.spring("running")
    dist.all_reduce(torch.ones(1))
    ran = True
    return trap

def outcome(kind, stage, rank, size, **options):
    try:
        notebook_launcher(job, size, args=[Trap(kind, stage, rank)], accelerator="cpu", **options)
    except nblaunch.LaunchError as error:
        return error.rank, str(error)
"""
NAMED = {
    "raise": "ValueError: bad batch",
    "segfault": "SIGSEGV",
    "abort": "SIGABRT",
    "oom": "out of memory",
    "bus": "/dev/shm",
    "sys.exit": "SystemExit: 37",
    "os._exit": "exited with code 0 without a result",
}
# An exception while sending costs only that value, and isn't a failure.
TABLE = [
    (kind, stage)
    for kind in NAMED
    for stage in ("loading", "running", "sending")
    if (kind, stage) != ("raise", "sending")
]


def check_fault(nb, kind, stage, rank, size, method="forkserver"):
    blamed, message = nb.get(f"outcome({kind!r}, {stage!r}, {rank}, {size}, start_method={method!r})")
    assert blamed == rank and NAMED[kind] in message and "Also" not in message, (kind, stage, message)
    assert "last words" in nb.get(f"nblaunch.last_run().logs({rank})")
    if kind not in ("oom", "os._exit"):
        assert f'if kind == "{kind}"' in message


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_every_fault_at_every_stage(nb, method):
    nb.run(FAULTS)
    for kind, stage in TABLE:
        check_fault(nb, kind, stage, 1, 2, method)


# Each launch costs seconds here, so the table is split, and is whole only when asked for.
@pytest.mark.parametrize(("kind", "stage"), TABLE if os.environ.get("CI") else TABLE[::7])
def test_every_fault_at_every_stage_under_spawn(nb, kind, stage):
    nb.run(FAULTS)
    check_fault(nb, kind, stage, 1, 2, "spawn")


def test_seeded_random_faults(nb):
    nb.run(FAULTS)
    chance = random.Random(0)
    for _ in range(25):
        size = chance.randint(1, 4)
        check_fault(nb, *chance.choice(TABLE), chance.randrange(size), size)
    assert nb.get("outcome('raise', 'never', 0, 4)") is None


def test_the_traceback_is_the_users_own(nb):
    nb.run(
        "def load():\n    try:\n        {}['key']\n    except KeyError as error:\n        raise ValueError('no key') from error"
    )
    error = nb.fail("%%distributed 4\n\ndist.barrier()\nload()").error
    assert "ranks 0-3 raised ValueError: no key" in error and "KeyError: 'key'" in error
    assert "----> 4 load()" in error and "nblaunch/" not in error


def test_the_error_carries_rank_cause_and_results(nb):
    nb.run("""
        class Odd(Exception):
            def __init__(self, a, b): super().__init__(f"{a}+{b}" + "!" * 10**6); self.guard = threading.Lock()
        def job():
            if nblaunch.rank() == 0: return "fine"
            raise Odd(3, 4)
        try:
            notebook_launcher(job, 2)
        except nblaunch.LaunchError as error:
            caught = error
    """)
    assert nb.get("caught.rank, type(caught.__cause__) is Odd, caught.results[1]") == (1, True, None)
    assert nb.get("'3+4' in str(caught), len(str(caught)) < 20_000") == (True, True)


def test_sys_exit_zero_is_success(nb):
    nb.run("%%distributed 2\nx = 1\nsys.exit(0)")
    assert nb.get("x") == 1


@pytest.mark.parametrize("wait", ["dist.barrier()", "nblaunch.barrier()"])
def test_a_rank_that_leaves_early_is_blamed(nb, wait):
    error = nb.fail(f"%%distributed 2 --cpu\nif rank == 0:\n    {wait}  # nobody comes").error
    assert "rank 1 finished while rank 0" in error and "nobody comes" in error


def test_mismatched_collectives(nb):
    error = nb.fail("%%distributed 2\nnblaunch.gather(1) if rank else nblaunch.barrier()").error
    assert "rank 0 in barrier(), rank 1 in gather()" in error


def test_a_timeout_shows_native_hangs_grouped_and_keeps_progress(nb):
    error = nb.fail("""
        %%distributed 3 --cpu --timeout 4
        import ctypes
        progress = 5
        if rank == 2:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            while True: ctypes.PyDLL(None).sleep(999)  # holds the GIL
        dist.barrier()  # waits
    """).error
    waiting, stuck = error.split("rank 2:")
    assert "timeout of 4 s" in error and "ranks 0-1:" in waiting and "# waits" in waiting and "# holds the GIL" in stuck
    assert nb.get("progress") == 5


def test_progress_survives_another_ranks_error(nb):
    nb.run("weights = torch.zeros(1)")
    nb.fail("""
        %%distributed 2 --cpu
        try:
            weights += 7
            dist.barrier()
            assert rank == 0
            dist.barrier()
        finally:
            time.sleep(1 - rank)
            saved = True
    """)
    assert nb.get("weights.item(), saved") == (7, True)


BUSY = """
%%distributed 2 --cpu
import subprocess
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
subprocess.Popen(["sleep", "999"], start_new_session=True)
try:
    progress = 50
    Path(f"busy{rank}").touch()
    time.sleep(999) if rank else dist.barrier()
finally:
    Path(f"saved{rank}").touch()
"""


def start_busy(nb, code=BUSY):
    return nb.start(code).until(lambda: nb.exists("busy0", "busy1"))


def test_an_interrupt_lets_ranks_save_and_keeps_progress(nb):
    cell = start_busy(nb)
    nb.interrupt()
    assert cell.finish().error_name == "KeyboardInterrupt" and "time.sleep(999)" in cell.error
    assert nb.exists("saved0", "saved1") and nb.get("progress") == 50


def test_a_second_interrupt_kills(nb):
    cell = start_busy(
        nb, "%%distributed 2\ntry:\n    Path(f'busy{rank}').touch(); time.sleep(999)\nfinally:\n    time.sleep(999)"
    )
    nb.interrupt()
    cell.until(lambda: "interrupt again to kill" in cell.widgets)
    nb.interrupt()
    assert cell.finish().error_name == "KeyboardInterrupt"


def test_an_interrupt_while_serializing_or_starting(nb):
    nb.run("class Slow:\n    def __reduce__(self): Path('pickling').touch(); time.sleep(999)")
    cell = nb.start("notebook_launcher(print, 2, args=[Slow()])").until(lambda: nb.exists("pickling"))
    nb.interrupt()
    assert cell.finish().error_name == "KeyboardInterrupt"
    cell = nb.start("notebook_launcher(time.sleep, 2, args=[999], start_method='spawn')")
    cell.until(lambda: "starting" in cell.widgets)
    nb.interrupt()
    assert cell.finish().error_name == "KeyboardInterrupt"


def test_an_interrupt_while_receiving_applies_everything(nb):
    nb.run("class Rude:\n    def __reduce__(self): return os.kill, (KERNEL, signal.SIGINT)\nKERNEL = os.getpid()")
    cell = nb.fail("%%distributed 2\nfirst, rude, again, last = 1, Rude(), Rude(), 2")
    assert cell.error_name == "KeyboardInterrupt" and nb.get("first, last") == (1, 2)


@pytest.mark.parametrize("method", ["forkserver", "fork", "spawn"])
def test_nothing_outlives_a_killed_kernel_but_the_logs(new_notebook, method):
    nb = new_notebook()
    start_busy(nb, BUSY.replace("--cpu", f"--cpu --start-method {method} --log-dir logs\nprint('kept')"))
    wait_until(lambda: [log.read_text() for log in nb.folder.glob("logs/*/rank1.log")] == ["kept\n"])
    nb.process.kill()
    wait_until(lambda: not nb.helpers())


def test_a_killed_supervisor_or_server(nb):
    cell = start_busy(
        nb,
        "%%distributed 2\nPath('parent').write_text(str(os.getppid()))\ndist.barrier()\nPath(f'busy{rank}').touch()\ntime.sleep(999)",
    )
    supervisor = psutil.Process(int((nb.folder / "parent").read_text()))
    supervisor.parent().kill()
    supervisor.kill()
    assert "died" in cell.finish().error
    assert nb.get("notebook_launcher(nblaunch.rank, 2)") == [0, 1]


def test_exit_hooks_run_and_strays_do_not_hold_the_cell(nb):
    cell = nb.run("""
        %%distributed 1 --out done
        import atexit, concurrent.futures, subprocess
        atexit.register(Path("hook").touch)
        unclosed = open("unclosed", "w"); unclosed.write("data")
        concurrent.futures.ThreadPoolExecutor().submit(lambda: (time.sleep(0.2), Path("upload").touch()))
        threading.Thread(target=time.sleep, args=[999], name="stray").start()
        subprocess.Popen(["sleep", "999"])
        done = True
    """)
    assert (
        nb.exists("hook", "upload") and (nb.folder / "unclosed").read_text() == "data" and "thread stray" in cell.text
    )


def test_restarts_keep_each_attempts_log(nb):
    nb.run(
        "def job():\n    print('attempt', n := os.environ['TORCHELASTIC_RESTART_COUNT'])\n    dist.barrier()\n    assert n == '2'\n    return n"
    )
    assert nb.get("notebook_launcher(job, 2, max_restarts=2)") == ["2", "2"]
    assert all(f"attempt {n}" in nb.get("nblaunch.last_run().logs(1)") for n in range(3))
    assert "AssertionError" in nb.fail("notebook_launcher(job, 2, max_restarts=1)").error


def test_input_and_breakpoints_prompt_in_the_notebook(nb):
    cell = nb.run("%%distributed 2 --gather said\nsaid = input('name? ')", answers=["a", "b"])
    assert sorted(nb.get("said")) == ["a", "b"] and sorted(cell.prompts) == ["[rank 0] name? ", "[rank 1] name? "]
    cell = nb.run("%%distributed 2\nsecret = 4100 + rank\nbreakpoint()\npass", answers=["p secret", "c"] * 2)
    assert "4100" in cell.text and "4101" in cell.text
    assert cell.prompts[0] == cell.prompts[1] != cell.prompts[2] == cell.prompts[3]


def test_debug_opens_the_first_failing_frame(nb):
    nb.run("def job():\n    secret = 4100\n    raise ValueError")
    cell = nb.fail("%%distributed 2 --debug\njob()", answers=["p 2 * secret", "q"])
    assert "8200" in cell.text and len(cell.prompts) == 2 and "ValueError" in cell.error


def test_prompts_without_stdin_fail_clearly(nb):
    for code in ("input()", "breakpoint()\npass"):
        assert "has no stdin" in nb.fail(f"%%distributed 2\n{code}").error
    cell = nb.fail("%%distributed 2 --debug\n1 / 0")
    assert "has no stdin" in cell.text and "ZeroDivisionError" in cell.error


def test_an_interrupt_at_a_prompt(nb):
    cell = nb.start("%%distributed 2\ninput()", answers=[])
    cell.until(lambda: cell.prompts)
    nb.interrupt()
    assert cell.finish().error_name == "KeyboardInterrupt"


def test_secrets_are_hidden_everywhere(nb):
    nb.run("""
        token = "s3cr3t" * 3
        def job():
            for character in os.environ["TOKEN"]:
                print(character, end=""); time.sleep(0.02)
            display(os.environ["TOKEN"])
            raise ValueError(os.environ["TOKEN"])
    """)
    cell = nb.fail("notebook_launcher(job, 1, env={'TOKEN': token})")
    assert "s3cr3t" not in str(cell.messages) and nb.get("nblaunch.last_run().logs(0)") == "$TOKEN"


def test_a_short_value_is_hidden_if_it_is_named_like_a_secret(nb):
    variables = {"DB_PASSWORD": "hunter2", "TOKENIZERS_PARALLELISM": "false", "USE_KEY": "true", "SEED": "1234"}
    nb.run(f"notebook_launcher(print, 1, args=['hunter2 false true 1234'], env={variables})")
    assert nb.get("nblaunch.last_run().logs(0)") == "$DB_PASSWORD false true 1234\n"


def test_listens_only_on_loopback_and_beside_another_kernel(nb, new_notebook):
    cell = start_busy(nb)
    sockets = [each for process in nb.helpers() for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert new_notebook().get("notebook_launcher(lambda: nblaunch.all_reduce(1), 2)") == [2, 2]
    os.kill(nb.process.pid, signal.SIGINT)
    cell.finish()


def test_a_rank_cannot_launch(nb):
    assert "can't launch others" in nb.fail("%%distributed 2\nnotebook_launcher(print, 2)").error


def test_a_full_disk_costs_only_the_log(nb):
    nb.run("""
        from unittest import mock
        full = mock.patch("nblaunch.run.folder.RunFolder._log", lambda *_: "/dev/full")
    """)
    cell = nb.run("with full: out = notebook_launcher(lambda: print('still shown') or 5, 1)")
    assert nb.get("out") == [5] and "still shown" in cell.text and "No space left" in cell.text


def test_run_folders_are_private_and_pruned(tmp_path, monkeypatch):
    from nblaunch.run.folder import RunFolder, default_root

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for number in range(105):
        (old := default_root() / f"2000-{number:03}").mkdir()
        os.utime(old, (0, 0))
    folder = RunFolder(None)
    folder.write("rank0", "x")
    folder.close("rank0")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder.path, default_root())} == {0o700}
    assert len(list(default_root().iterdir())) == 100 and folder.read("rank0") == "x"


def test_silence_shows_stacks_and_stops_nothing():
    from nblaunch import events
    from nblaunch.run.state import RunState
    from nblaunch.run.stopping import SILENCE_S, Stopping

    state = RunState("", 2, 1, 10)
    for rank in (0, 1):
        state.apply(rank, events.Started(), 1)
    stopping = Stopping(state, None)
    sent = {now: commands for now in range(2, 10 * SILENCE_S) if (commands := stopping.commands(now, 0))}
    assert list(sent) == [1 + SILENCE_S * factor for factor in (1, 2, 4, 8)]
    assert {type(command) for commands in sent.values() for _, command in commands} == {events.DumpStack}
    assert "No output for" in state.notice and state.stop_reason is None


def test_a_child_whose_parent_died_before_it_could_ask_ends_at_once():
    code = "import os; from nblaunch.system import die_with_parent; die_with_parent(os.getppid() + {}); print('on')"
    said = [subprocess.run([sys.executable, "-c", code.format(n)], capture_output=True).stdout for n in (0, 1)]
    assert said == [b"on\n", b""]
