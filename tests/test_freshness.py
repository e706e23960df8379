"""Whatever is warmed or started ahead notices when the notebook moves on."""

import pytest

from tests.jupyter import wait_until


@pytest.fixture
def nb(new_notebook, tmp_path):
    """A kernel with a folder of installed packages that the test can fill."""
    (tmp_path / "site-packages").mkdir()
    return new_notebook(PYTHONPATH=str(tmp_path / "site-packages"))


def install(nb, name, source):
    (nb.folder / "site-packages" / f"{name}.py").write_text(source)
    nb.run(f"import importlib\nimportlib.invalidate_caches()\nimport {name}")


def test_libraries_are_warm_until_they_go_stale(nb):
    install(nb, "lib", "import os\nPID, HOME, VERSION = os.getpid(), os.environ.get('LIB_HOME'), 1")
    nb.run("def look(): return lib.PID != os.getpid(), lib.HOME, lib.VERSION, os.environ.get('OTHER')")
    assert nb.get("notebook_launcher(look, 1)") == [(True, None, 1, None)]
    nb.run("os.environ.update(LIB_HOME='a', OTHER='b')")
    assert nb.get("notebook_launcher(look, 1)") == [(True, "a", 1, "b")]
    nb.run("del os.environ['OTHER']")
    assert nb.get("notebook_launcher(look, 1, env={'LIB_HOME': 'c'})") == [(True, "c", 1, None)]
    nb.run("""
        Path(lib.__file__).write_text(Path(lib.__file__).read_text() + "00")
        importlib.reload(lib)
    """)
    assert nb.get("notebook_launcher(look, 1)") == [(True, "a", 100, None)]


def test_a_library_that_cannot_be_shared_is_imported_by_each_rank(nb):
    install(nb, "reads_rank", "import os\nRANK = os.environ.get('RANK')")
    install(
        nb,
        "starts_thread",
        "import threading, time\nT = threading.Thread(target=time.sleep, args=[999], daemon=True)\nT.start()",
    )
    install(
        nb,
        "tracker",
        "import atexit, os\natexit.register(lambda: open('flushed' + os.environ.get('RANK', ''), 'w').close())",
    )
    look = "lambda: (reads_rank.RANK, starts_thread.T.is_alive(), tracker.__name__)"
    assert nb.get(f"notebook_launcher({look}, 2)") == [("0", True, "tracker"), ("1", True, "tracker")]
    assert nb.exists("flushed0", "flushed1")


def test_own_modules_folder_and_path_are_those_of_now(nb):
    (nb.folder / "helpers.py").write_text("VERSION = 1")
    nb.run("import helpers, importlib\ndef look(): return helpers.VERSION, os.listdir()[:1]")
    assert nb.get("notebook_launcher(look, 2)[1][0]") == 1
    (nb.folder / "helpers.py").write_text("VERSION = 22")
    assert "helpers.py" in nb.run("notebook_launcher(look, 2)").text
    nb.run("importlib.reload(helpers)\nsys.path.insert(0, os.getcwd())\nos.mkdir('é a')\nos.chdir('é a')")
    cell = nb.run("seen = notebook_launcher(look, 2)[1]")
    assert nb.get("seen") == (22, []) and "helpers.py" not in cell.text
    nb.run("os.chdir('..'); os.rmdir('é a'); os.mkdir('é a'); os.chdir('é a'); Path('new').touch()")
    assert nb.get("notebook_launcher(look, 2)[1]") == (22, ["new"])


def test_a_users_random_py_does_not_break_the_server(nb):
    (nb.folder / "random.py").write_text("raise SystemExit('the wrong random')")
    nb.run("%reload_ext nblaunch")
    assert nb.get("notebook_launcher(nblaunch.rank, 2)") == [0, 1]


def waiting_ranks(nb):
    return wait_until(
        lambda: len(found := [each for each in nb.helpers() if each.status() == "stopped"]) == 2 and found
    )


def test_every_launch_finds_paused_ranks_waiting_which_are_replaced_when_dead(nb):
    for _ in ("the first launch", "the next"):
        assert {each.pid for each in waiting_ranks(nb)} == set(nb.get("notebook_launcher(os.getpid, 2)"))
    victim = waiting_ranks(nb)[1]
    supervisor = victim.parent()
    victim.kill()
    wait_until(lambda: not victim.is_running() and supervisor.status() == "sleeping")
    assert nb.get("notebook_launcher(nblaunch.rank, 2)") == [0, 1]


def test_a_change_that_the_glance_between_cells_overlooks_still_counts(nb):
    nb.run("os.environ['COLOUR'] = 'red'; look = lambda: (os.environ['COLOUR'], sys.path[0])")
    nb.run("notebook_launcher(look, 2)")
    nb.run("os.environ['COLOUR'] = 'tan'; sys.path[0] = '/elsewhere'")
    assert nb.get("notebook_launcher(look, 2)") == [("tan", "/elsewhere")] * 2


def test_under_spawn_a_supervisor_waits_until_it_goes_stale(nb):
    look = "notebook_launcher(os.getppid, 1, start_method='spawn')[0]"
    nb.run(look)
    waiting = {each.pid for each in nb.helpers()}
    assert nb.get(look) in waiting
    waiting = {each.pid for each in nb.helpers()}
    assert nb.get(look.replace("1,", "1, env={'TORCH_HOME': 'new'},")) not in waiting
