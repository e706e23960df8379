"""Code that knows nothing of ranks runs once, and its models' calls are divided."""

from pathlib import Path

import pytest

MODELS = (Path(__file__).parent / "dividing" / "models.py").read_text()
DIVIDED = "%%distributed 2 --cpu --divide\n"
TRAINING = """
import copy, torch.nn.functional as F
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)).double()
X, plain = torch.randn(11, 4).double(), copy.deepcopy(model)
def train(net, steps=4, between=lambda step: None):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(steps):
        loss = net(X).sin().sum()
        between(step)
        optimizer.zero_grad(); loss.backward(); optimizer.step()
    return net
def is_like_plain(net):
    torch.testing.assert_close(net.state_dict(), train(copy.deepcopy(plain)).state_dict())
    return True
"""


def divided(nb):
    return nb.get("nblaunch.last_run().divided")


@pytest.mark.parametrize(("ranks", "first"), [(2, 0), (3, 150)])
def test_generated_models_train_as_in_a_plain_cell(new_notebook, ranks, first):
    nb = new_notebook()
    nb.run("torch.set_default_dtype(torch.float64)\n" + MODELS)
    outcomes = f"{{seed: outcome(seed) for seed in range({first}, {first + 25})}}"
    nb.run(f"plain = {outcomes}")
    nb.run(f"%%distributed {ranks} --cpu --divide --out found\nfound = {outcomes}")
    assert nb.get("differing(plain, found)") == {} and "Model" in divided(nb)


MODES = {
    "model(x)": "once",
    "nblaunch.prepare(model)(x.to(device)); nblaunch.log(n=1); x.split(1)": "once",
    "nn.Linear(1, 1)": "once",
    "helpers.use(model)": "once",
    "x + 1": "no model",
    "model(x); rank": "`rank`",
    "model(x); size()": "`world_size`",
    "model(x); os.environ.get('LOCAL_RANK')": "`LOCAL_RANK`",
    "model(x); dist.barrier()": "torch.distributed",
    "model(x)\nfrom nblaunch import split as part\npart([1])": "`split`",
    "model(x); gather(1)": "`gather`",
    "model(x); nblaunch.prepare(model, shard=None)": "`shard=`",
    "torch.nn.parallel.DistributedDataParallel(model)": "DistributedDataParallel",
    "def later():\n    import accelerate\n    accelerate.Accelerator()\nmodel(x)": "Accelerator",
    "aware.use(model)": "torch.distributed",
}


def test_the_plan_line_says_which_way_and_why(nb):
    (nb.folder / "helpers.py").write_text("def use(model): return len(list(model.parameters()))")
    (nb.folder / "aware.py").write_text("import torch.distributed as d\ndef use(model): return d.get_rank()")
    nb.run(
        "import aware, helpers\nfrom nblaunch import gather\nmodel, x = nn.Linear(1, 1), torch.ones(2, 1)\ndef size(): return world_size"
    )
    for index, (code, said) in enumerate(MODES.items()):
        line = nb.run(f"%%distributed 2 --cpu\nPath(f'ran{index}-{{os.getpid()}}').touch()\n{code};").text.splitlines()[
            0
        ]
        assert ("once, divided" if said == "once" else said) in line, code
        assert len(list(nb.folder.glob(f"ran{index}-*"))) == (1 if said == "once" else 2), code
    assert "on each rank: as asked" in nb.run("%%distributed 2 --cpu --each\nmodel(x);").text
    for flags in ("--keep", "--gather x"):
        assert "can't run once" in nb.fail(f"%%distributed 2 --divide {flags}\nmodel(x)").error


def test_it_is_a_world_of_one(nb):
    nb.run(DIVIDED + "seen = rank, world_size, dist.is_initialized(), os.environ.get('WORLD_SIZE'), nblaunch.gather(1)")
    assert nb.get("seen") == (0, 1, False, None, [1])


def test_functions_and_folds(nb):
    nb.run(TRAINING)
    nb.run("nets = notebook_launcher(train, (model,), num_processes=3, accelerator='cpu', mode='divide')")
    assert nb.get("len(nets), nets[0] is nets[2], is_like_plain(nets[0])") == (3, True, True) and divided(nb)
    nb.run("nets = nblaunch.run_folds(lambda k: train(model), 2, ranks_per_fold=2, accelerator='cpu', mode='divide')")
    assert nb.get("list(map(is_like_plain, nets))") == [True, True] and divided(nb) == ["Sequential"]


def test_small_work_and_obstacles_are_named(nb):
    nb.run(TRAINING + "class Centre(nn.Linear):\n    def forward(self, x): return super().forward(x - x.mean(0))")
    assert (
        "`Sequential` runs whole, because each call is too little"
        in nb.run("%%distributed 2 --cpu\ntrain(model);").text
    )
    assert nb.get("is_like_plain(model)") and divided(nb) == []
    assert (
        "`Centre` runs whole, because its rows depend on each other, through `mean`"
        in nb.run(DIVIDED + "train(Centre(4, 2).double());").text
    )


@pytest.mark.parametrize("moment", ["between the passes", "in a forward pass"])
def test_a_dead_helper_costs_no_progress(nb, moment):
    nb.run(
        TRAINING
        + """
class Fatal(nn.Identity):
    def forward(self, x):
        Path(f"pid-{os.getpid()}").touch()
        if os.path.exists(f"die-{os.getpid()}"): os.abort()
        return x
model.append(Fatal())
def kill(step, at_once):
    for pid in {int(each.name[4:]) for each in Path().glob("pid-*")} - {os.getpid()} if step == 1 else ():
        os.kill(pid, signal.SIGKILL) if at_once else Path(f"die-{pid}").touch()
"""
    )
    text = nb.run(DIVIDED + f"train(model, between=lambda step: kill(step, {'between' in moment}));").text
    assert "goes on alone" in text and "rank 1 was killed by SIG" in text and nb.get("is_like_plain(model)")


def test_errors_are_the_calls_own_and_leave_no_trace(nb):
    nb.run("model, ids = nn.Sequential(nn.BatchNorm1d(1), nn.Embedding(5, 2)), torch.arange(8) % 5")
    nb.run("""
        class Both(nn.Module):
            def __init__(self): super().__init__(); self.norm, self.embed = model
            def forward(self, x, ids): return self.embed(ids) * self.norm(x)
        net, x = Both(), torch.rand(8, 1)
    """)
    for row in (0, -1):
        error = nb.fail(DIVIDED + f"net(x, ids); bad = ids.clone(); bad[{row}] = 9\nnet(x, bad)").error
        assert "IndexError" in error and "net(x, bad)" in error and "Abandoned" not in error and divided(nb) == ["Both"]
    assert nb.get("model[0].num_batches_tracked.item()") == 2


@pytest.mark.parametrize("ending", ["interrupt", "timeout"])
def test_stopping_keeps_the_progress(nb, ending):
    nb.run(TRAINING + "steps = []")
    loop = "try: train(model, 10**9, lambda step: (steps.append(1), step == 5 and Path('going').touch()))\nfinally: last = model(X).shape"
    cell = nb.start(f"%%distributed 2 --cpu --divide {'--timeout 5' * (ending == 'timeout')}\n{loop}")
    if ending == "interrupt":
        cell.until(lambda: nb.exists("going"))
        nb.interrupt()
    assert ("KeyboardInterrupt" if ending == "interrupt" else "timeout") in cell.finish().error
    assert nb.get("len(steps) > 0, tuple(last), model[0].weight.equal(plain[0].weight)") == (True, (11, 2), False)


@pytest.mark.parametrize("wrap", ["nn.DataParallel(net)", "torch.compile(net, backend='aot_eager')"])
def test_wrappers(nb, wrap):
    nb.run(TRAINING + f"def wrapped(net): return {wrap}")
    assert "nblaunch:" not in nb.run(DIVIDED + "train(wrapped(model));").text
    assert nb.get("is_like_plain(model)") and divided(nb)


def test_a_compiled_function_runs_whole(nb):
    nb.run(TRAINING)
    nb.run(
        DIVIDED
        + "forward = torch.compile(lambda x: model(x) * 1, backend='aot_eager', fullgraph=True)\nout = forward(X); del forward"
    )
    nb.run(
        "torch.testing.assert_close(out, plain(X)); torch.testing.assert_close(model.state_dict(), plain.state_dict())"
    )


def test_autocast_and_a_scaler(nb):
    nb.run(
        TRAINING
        + """
model, plain, X = model.float(), plain.float(), X.float()
def step(net):
    with torch.autocast("cpu", torch.bfloat16): out = net(X)
    torch.amp.GradScaler("cpu").scale(out.float().sin().sum()).backward()
    return out.dtype
step(plain)
"""
    )
    nb.run(DIVIDED + "dtype = step(model)")
    nb.run("torch.testing.assert_close(*(net[3].weight.grad / 2**16 for net in (model, plain)), atol=0.1, rtol=0.05)")
    assert nb.get("dtype == torch.bfloat16") and divided(nb) == ["Sequential"]


def test_each_row_has_its_own_draws_and_a_seed_repeats_them(nb):
    nb.run("model = nn.Sequential(nn.Linear(1, 200), nn.Dropout())")
    nb.run(
        DIVIDED
        + """
def masks(): torch.manual_seed(1); return torch.cat([model(torch.ones(6, 1)) == 0 for _ in range(2)])
first, second = masks(), masks()
before = torch.get_rng_state(); model.eval()(torch.ones(6, 1)); is_untouched = before.equal(torch.get_rng_state())
"""
    )
    assert nb.get("len(first.unique(dim=0)), first.equal(second), is_untouched") == (12, True, True) and divided(nb)


def test_frozen_weights_are_sent_once_and_dropped_models_are_freed(nb):
    nb.run(TRAINING + "model[0].requires_grad_(False)")
    nb.run(
        DIVIDED
        + """
import gc, weakref
from unittest import mock
from nblaunch.dividing.wire import Wire
with mock.patch.object(Wire, "broadcast", autospec=True, side_effect=Wire.broadcast) as spy:
    train(model)
times = sum(each is model[0].weight for call in spy.call_args_list for each in call.args[1])
gone = weakref.ref(train(copy.deepcopy(model))[0].weight); del spy; gc.collect(); is_freed = gone() is None
"""
    )
    assert nb.get("times, is_freed") == (1, True)


def test_a_patch_that_only_rank_zero_has_is_noticed(nb):
    nb.run(TRAINING)
    cell = nb.run(DIVIDED + "nn.Tanh.forward = lambda self, x: x * 0\nout = model.eval()(X).detach()")
    assert nb.get("len(out.unique(dim=0))") == 1 and "Sequential" not in divided(nb) and cell.error is None


def test_the_rest_of_torch_works_as_ever(nb):
    nb.run("""
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, i): return prepare(torch.ones(4, 4)).detach()
        model, prepare = nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3)), nn.Linear(4, 4)
        model.loss = nn.functional.mse_loss
    """)
    nb.run(
        DIVIDED
        + """
for _ in range(2):
    for x in torch.utils.data.DataLoader(Rows(), None, num_workers=1): model(x + torch.rand(4, 4)).sum().backward()
torch.save(model, "model.pt"); model.eval()
copies = torch.jit.script(model), torch.jit.trace(model, x), torch.fx.symbolic_trace(model), torch.func.vmap(lambda row: model(row[None])[0])
for each in copies: torch.testing.assert_close(each(x), model(x))
del copies, each
"""
    )
    assert "Sequential" in divided(nb)


def test_the_panel_shows_the_wait_for_data(nb):
    nb.run("model = nn.Linear(1, 1)\ndef slow(batch): time.sleep(0.1); return torch.ones(2, 1)")
    cell = nb.start(
        "%%distributed 2 --cpu\nwhile not os.path.exists('go'): model(next(iter(torch.utils.data.DataLoader([0], collate_fn=slow))))"
    )
    cell.until(lambda: "waits for data" in cell.widgets)
    (nb.folder / "go").touch()
    assert cell.finish().error is None
