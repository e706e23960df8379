"""Loading, reloading and unloading the extension, beside other extensions too."""

import os

import pytest

from tests.jupyter import wait_until


def test_it_unloads_and_loads_again(new_notebook):
    nb = new_notebook()
    nb.run("%%distributed 2\nx = 1")
    nb.run("%unload_ext nblaunch")
    wait_until(lambda: not nb.helpers())
    assert "not found" in nb.start("%%distributed 2\nx = 2").finish().text
    nb.run("%load_ext nblaunch\n%load_ext nblaunch\n%reload_ext nblaunch")
    nb.run("%%distributed 2\nx = 3")
    assert nb.get("x") == 3 and "--gather NAMES" in nb.get("get_ipython().find_cell_magic('distributed').__doc__")
    assert nb.get("sum('nblaunch' in each.__module__ for each in get_ipython().events.callbacks['post_run_cell'])") == 1


def test_reloading_costs_neither_kept_ranks_nor_a_background_run(nb):
    nb.run(
        "def job():\n    while not Path('go').exists(): time.sleep(0.01)\n    return 7\nrun = nblaunch.start(job, 1)"
    )
    nb.run("%%distributed 2 --keep\nmine = rank + 1")
    nb.run("%reload_ext nblaunch")
    nb.run("%%distributed --gather mine\nPath('go').touch()")
    nb.run("%distributed stop")
    assert nb.get("mine, run.wait()") == ([1, 2], [7])


@pytest.mark.parametrize("reload", ["%autoreload", "importlib"])
def test_a_reloaded_module_reaches_new_and_kept_ranks(new_notebook, reload):
    def write(version):
        source = f"RATE, SEEN = 0, []\ndef version(): return {version}\nclass Model:\n    def version(self): return {version}"
        (nb.folder / "helpers.py").write_text(source + "\nEXTRA = 1" * (version > 4))
        os.utime(nb.folder / "helpers.py", (2e9 + version * 10,) * 2)

    nb = new_notebook()
    write(0)
    nb.run("%load_ext autoreload\n%autoreload 2" if reload == "%autoreload" else "import importlib")
    nb.run("import helpers\nfrom helpers import version\nmodel = helpers.Model()")
    for number, flags in enumerate(["2", "2", "2 --keep", "", "", ""], start=1):
        write(number)
        nb.run("importlib.reload(helpers)" if reload == "importlib" else "pass")
        nb.run("helpers.RATE = 5")
        look = "helpers.version(), helpers.Model().version(), version(), model.version(), helpers.RATE"
        cell = nb.run(f"%%distributed {flags} --gather seen\nseen = {look}")
        assert (
            nb.get("seen") == [nb.get(look)] * 2 and nb.get("seen[0][0]") == number and "has changed" not in cell.text
        )
    nb.run("%distributed stop")


@pytest.mark.parametrize(
    "top",
    [
        "# train\n%%distributed 2 --gather a,b",
        "\n  \n%%distributed 2 --gather a,b",
        "%%Distributed 2 --CPU --Gather=a, b",
        "%%distributed n=2 gather=a,b timeout=2h",
        "%%distributed --env n=5 num_processes=2 \N{EM DASH}gather a b --timeout 90m",
        "%%distributed --gather a b 2",
    ],
)
def test_the_line_as_people_type_it(nb, top):
    nb.run(f"get_ipython().run_cell({top + chr(10) + 'a, b = rank, sys._getframe().f_lineno'!r}).raise_error()")
    line = top.lstrip().count("\n") + 2
    assert nb.get("a, b") == ([0, 1], [line, line])


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("import os\n%%distributed 2\nx = 1", "must be the first line"),
        ("%%distributed 2\n%%distributed 2\nx = 1", "twice"),
        ("notebook_launcher(print, nprocs=2)", "Did you mean num_processes?"),
        ("notebook_launcher(print(), 2)", "not `train()`"),
        ("%%distributed 1\nnblaunch.log(0.5)", "log(loss=loss)"),
    ],
)
def test_the_usual_mistakes_are_explained_without_our_frames(nb, cell, said):
    error = nb.fail(cell).error
    assert said in error and "nblaunch/" not in error, error


def test_commands_and_help_take_either_number_of_percent_signs(nb):
    for magic in ("%distributed", "%%distributed"):
        assert "No ranks" in nb.run(f"{magic} status").text and "--gather NAMES" in nb.run(f"{magic} --help").text
