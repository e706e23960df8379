"""Changes that need real ranks. test_merge.py has the rules, and test_differential.py the comparison with plain cells."""

import json

import pytest


def test_after_split_what_the_ranks_differ_in_is_named(nb):
    nb.run("preds, model = np.zeros(4), nn.BatchNorm1d(1)")
    cell = nb.run("""
        %%distributed 2
        mine, total, net = nblaunch.split([0, 1, 2, 3]), 0, nblaunch.prepare(nn.BatchNorm1d(1))
        for row in mine:
            square = row * row
            preds[row] = square
            total += square
        everything = nblaunch.gather(mine)
    """)
    assert nb.get("preds.tolist()") == [0, 1, 4, 9] and "differ in `mine`, `total`, and" in cell.text


def test_after_split_on_kept_ranks_it_is_named_when_it_is_read(nb):
    nb.run("%%distributed 2 --keep --out made\nmade = np.zeros(4)")
    nb.run("%%distributed\nmade[nblaunch.split([0, 1, 2, 3])] = 1")
    text = nb.run("made\n%distributed stop").text
    assert text.count("differ in `made`") == 1


@pytest.mark.parametrize("wrap", ["nblaunch.prepare", "nn.parallel.DistributedDataParallel", ""])
def test_replicas_come_back_once_and_without_a_word(nb, wrap):
    nb.run("""
        from unittest import mock
        from nblaunch.shipping import baseline
        model = nn.Sequential(nn.Linear(1000, 1000), nn.BatchNorm1d(1000))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        spy = (patch := mock.patch.object(baseline, "open_reply", wraps=baseline.open_reply)).start()
    """)
    rows = "torch.rand(4, 1000)" + " * rank" * bool(wrap)
    cell = nb.run(
        f"%%distributed 3 --each\nnet = {wrap}(model)\nnet({rows}).square().sum().backward(); optimizer.step()"
    )
    sizes = nb.get("patch.stop(), [call.args[0].size for call in spy.call_args_list]")[1]
    assert "differ" not in cell.text and sizes[0] > 8e6
    assert not wrap or sum(sizes[1:]) < 1e5  # equal changes are sent twice if rank 0 is late


def test_a_rank_that_waits_to_send_does_not_hold_up_its_peer(nb):
    nb.run("big = np.zeros(10**6)")
    assert "rank 1" in nb.fail("%%distributed 2\nbig += 1\nif rank == 0: dist.barrier()").error
    assert nb.get("float(big.mean())") == 1


def test_folds_change_their_items_and_the_users_modules(nb):
    (nb.folder / "ledger.py").write_text(
        "ROWS = []\nclass Stats:\n    by_fold = {}\ndef note(k):\n    ROWS.append(k); Stats.by_fold[k] = 1"
    )
    nb.run(
        "import ledger\nitems = [{'k': k} for k in range(2)]\ndef fit(item): ledger.note(item['k']); item['done'] = True"
    )
    nb.run("nblaunch.run_folds(fit, items);")
    assert nb.get("ledger.ROWS, ledger.Stats.by_fold, [item['done'] for item in items]") == (
        [0, 1],
        {0: 1, 1: 1},
        [True] * 2,
    )
    assert "`ledger.ROWS`" in nb.run("notebook_launcher(ledger.note, (7,), 2);").text
    assert nb.get("ledger.ROWS, nblaunch.last_run().changed['ledger.ROWS']") == ([0, 1], [0, 1, 7])


def test_large_changes_of_folds_wait_on_disk(nb):
    nb.run("oof = np.zeros((3, 10**6))\ndef fit(k): oof[k] = k + 1; return np.ones(10**6)")
    assert nb.get("[float(each.sum()) for each in nblaunch.run_folds(fit, 3)], oof.mean(1).tolist()") == (
        [1e6] * 3,
        [1, 2, 3],
    )


def test_only_wait_applies_a_background_run(nb):
    nb.run("rows = []")
    nb.run("%%distributed 2 --background\nrows.append(1); x = 1; Path(f'up{rank}').touch(); time.sleep(999)")
    nb.run("run = nblaunch.last_run()\nwhile not (os.path.exists('up0') and os.path.exists('up1')): time.sleep(0.02)")
    assert nb.get("run.stop(), run.results, dict(run.changed), rows, 'x' in globals()") == (
        None,
        [None] * 2,
        {},
        [],
        False,
    )
    for _ in range(2):
        assert nb.fail("run.wait()").error_name == "KeyboardInterrupt" and nb.get("rows, x") == ([1], 1)


def test_background_folds_spare_what_the_notebook_did_meanwhile(nb):
    nb.run("oof, scores = np.zeros(3), []")
    nb.run("%%distributed --folds 2 --background\noof[fold] = 1; scores.append(fold)")
    nb.run("oof[2] = 5; scores.append('mine'); nblaunch.last_run().wait();")
    assert nb.get("oof.tolist(), scores") == ([1, 1, 5], ["mine", 0, 1])


def test_settings_in_the_users_modules_travel_however_they_were_set(nb):
    (nb.folder / "settings.py").write_text(
        "import os\nRANK = os.environ.get('RANK')\nSIZE = 1\nclass CFG:\n    lr = 1\n    @classmethod\n"
        "    def update(cls, **values):\n        for name in values: setattr(cls, name, values[name])\n"
    )
    nb.run("import settings\nsettings.CFG.update(lr=2, new=3); vars(settings).update(SIZE=4)")
    nb.run(
        "%%distributed 2 --gather seen\nseen = settings.CFG.lr, settings.CFG.new, settings.SIZE, settings.RANK\nsettings.CFG.update(lr=5)"
    )
    assert nb.get("seen, settings.CFG.lr") == ([(2, 3, 4, "0"), (2, 3, 4, "1")], 5)


@pytest.mark.parametrize("flags", ["", "--keep"])
def test_a_module_that_is_loaded_but_off_the_path(nb, flags):
    name = f"zoo{len(flags)}"
    (nb.folder / "hub" / name).mkdir(parents=True)
    (nb.folder / "hub" / name / "__init__.py").touch()
    (nb.folder / "hub" / name / "nets").mkdir()
    (nb.folder / "hub" / name / "nets" / "small.py").write_text("import torch\nclass Net(torch.nn.Identity): pass")
    (nb.folder / "hub" / "hubconf.py").write_text(f"from {name}.nets.small import Net\ndef net(): return Net()")
    nb.run(f"%%distributed 2 {flags}\npass")
    nb.run("net = torch.hub.load(os.path.abspath('hub'), 'net', source='local')")
    (nb.folder / f"{name}.py").write_text("raise ImportError('another module of that name')")
    nb.run(f"%%distributed 2 {flags}\nseen = net(3)")
    nb.run("%distributed stop")
    assert nb.get("seen") == 3


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_loader_workers_that_are_not_forked_know_the_notebooks_classes(nb, method):
    nb.run(f"""
        import collections
        Row, SHIFT = collections.namedtuple("Row", "x"), 10
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, i): return Row(torch.tensor(i + SHIFT))
        def load(): return list(torch.utils.data.DataLoader(Rows(), 2, num_workers=1, multiprocessing_context={method!r}))
    """)
    nb.run("%%distributed 1\n(batch,) = load()")
    assert nb.get("type(batch) is Row, batch.x.tolist()") == (True, [10, 11])


def test_setup_cells(nb):
    nb.run("delimiter = '|'")
    assert (
        "--setup" in nb.fail("import sqlite3\ndb = sqlite3.connect(':memory:')\nnotebook_launcher(lambda: db, 1)").error
    )
    nb.run("%%distributed 2 --keep\npass")
    try:
        nb.run(
            "%%distributed --setup\nimport csv\ncsv.register_dialect('piped', delimiter=delimiter)\ndb = sqlite3.connect(':memory:')"
        )
        nb.run("def look(_=0): return csv.get_dialect('piped').delimiter, db.execute('select 1').fetchone()[0]")
        nb.run("%%distributed --gather kept\nkept = look()")
        assert "Setup cell: import csv" in nb.run("%distributed status").text
        nb.run("%distributed stop")
        assert nb.get("[look(), *kept, *notebook_launcher(look, 2), *nblaunch.run_folds(look, 1)]") == [("|", 1)] * 6
        assert nb.fail("%%distributed --setup\n1 / 0").error_name == "ZeroDivisionError"
        nb.run("%%distributed 2\nlook()")
    finally:
        nb.run("%distributed clear-setup\n%distributed stop")
    assert "unknown dialect" in nb.fail("%%distributed 1\ncsv.get_dialect('piped')").error


def test_deep_nesting_never_ends_the_kernel(new_notebook):
    nb = new_notebook()
    nb.run("sys.setrecursionlimit(10**6)\ndeep = []\nfor _ in range(10**5): deep = [deep]")
    cell = nb.start("%%distributed 2\ndeeper = [deep, 1]; n = len(deep)").finish()
    # From Python 3.12 on, pickle has a limit of its own.
    assert "nested too deeply" in cell.error if cell.error else nb.get("deeper[0] is deep, n") == (True, 1)


def test_running_out_of_descriptors_is_named(new_notebook):
    nb = new_notebook()
    nb.run("""
        import contextlib, resource
        notebook_launcher(print, 2)
        limits, errors = resource.getrlimit(resource.RLIMIT_NOFILE), []
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        for spare in range(0, 60, 3):
            held = []
            with contextlib.suppress(OSError):
                while True: held.append(os.dup(0))
            for _ in range(spare): os.close(held.pop())
            try:
                assert notebook_launcher(nblaunch.rank, 2) == [0, 1]
            except Exception as error:
                errors.append(str(error))
            for each in held: os.close(each)
    """)
    errors = nb.get("errors")
    assert 0 < len(errors) < 20 and not [each for each in errors if "too many open files" not in each]


SECRET = "sk-0123/456789"
LEAKS = {
    "an error": "raise OSError(2, 'no', key)",
    "an error of its own": "class Odd(Exception):\n    def __str__(self): return self.held.key\n"
    "import types; error = Odd(); error.held = types.SimpleNamespace(key=key); raise error",
    "a display": "display({'application/json': {key: [key]}}, metadata={'k': key}, raw=True); time.sleep(0.3)",
    "a metric": "nblaunch.log({key: 1, 'text': key}); time.sleep(0.3)",
    "a value": "{'k': [key]}",
    "a value's text": "import types; types.SimpleNamespace(key=key)",
    "a URL": "import urllib.parse; print(urllib.parse.quote(key, ''))",
}


@pytest.mark.parametrize("flags", ["2 --max-restarts 1", "--folds 2 --retries 1"])
def test_secrets_show_nowhere(nb, flags):
    (nb.folder / "key").write_text(SECRET)
    nb.run("token = Path('key').read_text()")
    for name, code in LEAKS.items():
        cell = nb.start(f"%%distributed {flags} --env API_KEY={{token}}\nkey = os.environ['API_KEY']\n{code}").finish()
        cause = nb.get("repr(sys.last_value.__cause__) + str(sys.last_value.__cause__)") if cell.error else ""
        assert bool(cell.error) == ("error" in name), cell.error
        shown = json.dumps([cell.messages, cause], default=str)
        assert "456789" not in shown and ("$API_KEY" in shown or ("value" in name and "folds" in flags)), name


def test_a_path_in_env_does_not_cost_the_traceback_its_lines(nb):
    (nb.folder / "failing.py").write_text("def fail():\n    return 1 / 0  # here")
    assert "# here" in nb.fail("import failing\nnotebook_launcher(failing.fail, 1, env={'ROOT': os.getcwd()})").error
