"""What goes to the ranks and comes back, where that differs from a plain cell."""

import pytest


def test_only_what_is_read_is_sent(nb):
    nb.run("""
        unused, replaced, used = np.ones(10**6), np.ones(10**6), np.ones(10**6)
        def helper(): return replaced
        head = used[:1000]
    """)
    assert "KiB sent" in nb.run("%%distributed 2\nreplaced = 1\nx = helper() + head.sum()").text


def test_the_plan_line_names_large_variables(nb):
    nb.run("X, y = np.zeros(2**25, 'f4'), [1]")
    assert "128 MiB sent (X 128 MiB)" in nb.run("notebook_launcher(lambda: (len(X), y), 2)").text


def test_each_rank_has_a_private_copy_of_shared_pages(nb):
    nb.run("""
        import psutil
        t = torch.zeros(2**24)
        def job():
            t[0] = nblaunch.rank() + 1
            dist.barrier()
            return t.sum().item(), psutil.Process().memory_full_info().uss < t.nbytes
    """)
    assert nb.get("notebook_launcher(job, 2), t.sum().item()") == ([(1, True), (2, True)], 0)


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        (
            "held = Box(writer=Box(guard=threading.Lock()))",
            ["`held.writer.guard` (a threading.Lock)", "step()", "nblaunch.lock()"],
        ),
        ("import queue\nheld = {'jobs': [queue.Queue()]}", ["`held['jobs'][0]`", "Return the values"]),
        ("held = nn.Sequential(nn.Identity())\nheld[0].log = open('f', 'w')", ["`held.0.log`", "path"]),
        ("held = (lambda numbers: lambda: numbers)(i for i in [1])", ["`numbers` (a generator)"]),
        ("class held:\n    guard = threading.RLock()", ["`held.guard`"]),
        ("held = []\nfor _ in range(100_000): held = [held]", ["`held`", "too deeply"]),
    ],
)
def test_what_cannot_travel_is_named_by_its_path(nb, setup, expected):
    nb.run(f"from types import SimpleNamespace as Box\n{setup}\ndef step(): return held")
    cell = nb.fail("%%distributed 2\nPath('started').touch()\nstep()")
    assert cell.error_name == "ShippingError" and all(text in cell.error for text in expected), cell.error
    assert not nb.exists("started")


def test_a_launch_that_cannot_fit_is_refused(new_notebook):
    nb = new_notebook()
    nb.run(
        "import psutil\nsmall, huge = [1], np.lib.stride_tricks.as_strided(np.zeros(1), [psutil.virtual_memory().total], [8])"
    )
    error = nb.fail("notebook_launcher(lambda: (small, huge), 2)").error
    assert "is free" in error and "largest variables: huge" in error
    nb.run("del huge")


def test_results_too_large_for_memory_are_kept(new_notebook):
    nb = new_notebook()
    nb.run("from unittest import mock\nscarce = mock.patch('nblaunch.shipping.parcel.free_memory', lambda: 0)")
    nb.run("with scarce: mapped = notebook_launcher(lambda: np.arange(10**7), 1)[0]")
    assert nb.get("int(mapped[-1]), 'nblaunch' in Path('/proc/self/maps').read_text().replace(sys.prefix, '')") == (
        10**7 - 1,
        True,
    )
    assert "last_run().wait()" in nb.fail("with scarce: notebook_launcher(lambda: bytes(10**8), 1)").error
    assert nb.get("len(nblaunch.last_run().wait()[0])") == 10**8
    nb.run("del mapped")


def test_settings_logging_and_warnings(new_notebook):
    nb = new_notebook()
    nb.run("""
        import logging, warnings
        torch.set_default_dtype(torch.float64); torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cudnn.benchmark = True; torch.set_float32_matmul_precision("high"); torch.set_num_threads(3)
        np.seterr(divide="raise"); torch.set_printoptions(precision=1); os.umask(0o077)
        import pandas as pd; pd.set_option('display.precision', 1)
        warnings.filterwarnings("ignore", "boring")
        logging.basicConfig(level=logging.INFO, format="root:%(message)s")
        logger = logging.getLogger("train")
        logger.addHandler(logging.FileHandler("train.log", "w"))
        logger.info("before")
        def look():
            return (
                repr(torch.ones(1) / 3), torch.is_deterministic_algorithms_warn_only_enabled(), np.geterr(), os.umask(0o077),
                torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision(), torch.get_num_threads(), repr(pd.Series([1 / 3])),
            )
        def speak():
            warnings.warn("boring"); logger.info("during")
    """)
    assert nb.get("notebook_launcher(look, 2) == [look()] * 2")
    nb.run("notebook_launcher(speak, 2)\nlogger.info('after')")
    assert nb.get("nblaunch.last_run().logs(1)") == "root:during\n"
    assert (nb.folder / "train.log").read_text().split() == ["before", "during", "during", "after"]


def test_patches_and_the_state_of_own_modules(new_notebook):
    nb = new_notebook()
    (nb.folder / "config.py").write_text(
        "import os, threading\nLR, SEED, RANK, GUARD, TABLE = 0.1, 0, os.environ.get('RANK'), threading.Lock(), {}\n"
        "class CFG:\n    size = 1\n"
        "def seed(value):\n    global SEED\n    SEED = value\n"
    )
    (nb.folder / "engine.py").write_text(
        "import config\nfrom config import TABLE, CFG\n"
        "def look(): return config.LR, config.SEED, config.RANK, TABLE, CFG.size\n"
    )
    nb.run("""
        import functools, config, engine
        from config import CFG
        from PIL import ImageFile
        config.LR, CFG.size, ImageFile.LOAD_TRUNCATED_IMAGES = 0.5, 2, True
        config.seed(7); config.TABLE.update(a=1)
        original = nn.Identity.forward
        @functools.wraps(original)
        def forward(self, x): return original(self, x) + 1
        nn.Identity.forward = forward
        nn.ReLU.forward = torch.no_grad()(nn.ReLU.forward)
        def look():
            from PIL.ImageFile import LOAD_TRUNCATED_IMAGES
            return engine.look(), LOAD_TRUNCATED_IMAGES, nn.Identity()(1), nn.ReLU()(nn.Parameter(torch.ones(1))).requires_grad
    """)
    assert nb.get("notebook_launcher(look, 2)[1]") == ((0.5, 7, "1", {"a": 1}, 2), True, 2, False)
    nb.run("from unittest import mock\nmock.patch.object(nn.Tanh, 'forward', lambda self, x: 'patched').start()")
    assert nb.get("notebook_launcher(lambda: nn.Tanh()(0), 1)") == ["patched"]
    nb.run("%%distributed 2\nconfig.seed(8); config.TABLE['b'] = 2; CFG.size = 3")
    assert nb.get("engine.look()") == (0.5, 8, None, {"a": 1, "b": 2}, 3)


def test_the_notebooks_own_rank_and_device(nb):
    nb.run("rank, world_size, device = 8, 1, 'cpu'\ndef width(): return rank")
    nb.run("%%distributed 2 --cpu --gather seen\nseen = width(), world_size, device, local_rank")
    assert nb.get("seen, rank, world_size") == ([(8, 2, "cpu", 0), (8, 2, "cpu", 1)], 8, 1)
    assert "nblaunch.rank()" in nb.fail("%%distributed 2\nfirst = rank == 0").error
    nb.run("%%distributed 2\nrank = dist.get_rank()")
    nb.run("%%distributed 2 --gather rank\npass")
    assert nb.get("rank") == [0, 1]


def test_ddp_comes_back_plain_and_trained(nb):
    nb.run(
        "model = nn.Linear(1, 1, bias=False)\nzoo = {'best': model}\noptimizer = torch.optim.SGD(model.parameters(), lr=0.25)"
    )
    nb.run("""
        %%distributed 2 --cpu
        net = nn.parallel.DistributedDataParallel(model)
        loader = torch.utils.data.DataLoader(range(9), sampler=torch.utils.data.DistributedSampler(range(9)))
        for _ in range(40):
            optimizer.zero_grad()
            (net(torch.ones(1)) - 2 - 2 * rank).square().sum().backward()
            optimizer.step()
    """)
    assert nb.get("net is model, round(zoo['best'].weight.item(), 3), len(list(loader))") == (True, 3, 9)


def test_what_did_not_change_is_not_sent_back(nb):
    nb.run("X, words = torch.ones(10**7), ['word'] * 10**5")
    nb.run("""
        from unittest import mock
        from nblaunch.shipping import baseline
        with mock.patch.object(baseline, "open_reply", wraps=baseline.open_reply) as spy:
            get_ipython().run_cell_magic("distributed", "1", "pair, half = (X, words), X[:5_000_000]")
    """)
    assert nb.get("spy.call_args.args[0].size < 20_000, pair[0] is X, pair[1] is words") == (True, True, True)


def test_out_and_gather(nb):
    nb.run("kept, ignored = [], []")
    cell = nb.run("""
        %%distributed 2 --out a,kept --gather b,only
        a = b = c = rank + 1
        kept.append(1); ignored.append(1)
        if rank == 1: only = 5
    """)
    assert nb.get("a, b, only, kept, ignored, 'c' in globals()") == (1, [1, 2], [None, 5], [1], [], False)
    assert "`only` didn't come from rank 0" in cell.text
    nb.run("%%distributed 2 --gather made\nclass New: pass\nmade = New()")
    assert nb.get("[type(each) is New for each in made]") == [True, True]


def test_a_value_that_cannot_return_costs_only_itself(nb):
    nb.run("""
        class Touchy:
            def __reduce__(self): return int, ("not a number",)
        results, stale = {}, "old"
    """)
    cell = nb.run("""
        %%distributed 2
        stale, touchy, score = threading.Lock(), Touchy(), 0.9
        results.update(rows=(i for i in "ab"), loss=0.1)
        deep = []
        for _ in range(100_000): deep = [deep]
    """)
    assert nb.get("score, results['loss'], isinstance(stale, str)") == (0.9, 0.1, False)
    assert all(name in cell.text for name in ("`stale`", "`touchy`", "`results['rows']`", "`deep`"))
    assert "couldn't come back" in nb.fail("stale.acquire()").error
    cell = nb.run("out = notebook_launcher(lambda: (Touchy(), torch.ones(2), threading.Lock()), 2)")
    assert nb.get("out[1][1].tolist()") == [1, 1] and "`result[0]`" in cell.text and "`result[2]`" in cell.text


def test_a_function_changes_nothing_and_loses_nothing(nb):
    nb.run("""
        SCALE, model, history = 1, nn.Linear(1, 1), []
        class Box:
            def size(self): return SCALE
        def train(net):
            net.eval(); history.append(1)
            nn.init.constant_(net.weight, 7)
        def train_and_return():
            nn.init.constant_(model.weight, 7)
            return model.state_dict(), Box()
    """)
    assert "`history`, `model`" in nb.run("notebook_launcher(train, 2, args=(model,))").text
    changed = "nblaunch.last_run().changed"
    assert nb.get(f"model.weight.item() == 7, history, {changed}['model'].weight.item(), {changed}['history']") == (
        False,
        [],
        7,
        [1],
    )
    assert "nblaunch:" not in nb.run("box = notebook_launcher(train_and_return, 2)[1][1]\nSCALE = 50").text
    assert nb.get("type(box) is Box, box.size()") == (True, 50)
    assert (
        "nblaunch:"
        not in nb.run("notebook_launcher(lambda: model.eval()(torch.ones(1)).backward(), 2, mode='each')").text
    )


def test_the_kernel_keeps_nothing_of_a_launch(nb):
    nb.run("import weakref\ndata = torch.ones(10)\nwatch = weakref.ref(data)")
    nb.run("%%distributed 2\nx = data.sum().item()")
    nb.run("import gc\ndel data\ngc.collect()")
    assert nb.get("watch() is None")


def test_lazy_annotations_may_name_what_is_not_defined(nb):
    if nb.get("sys.version_info < (3, 14)"):
        pytest.skip("they are lazy from Python 3.14 on")
    nb.run(
        "class Box:\n    item: Later\n    def get(self) -> Later: return 4\ndef job(x: Later = 3): return x + Box().get()"
    )
    assert nb.get("notebook_launcher(job, 1), list(nblaunch.run_folds(job, 1, resume='cv'))") == ([7], [4])
