"""prepare() gives the training of one device, and the frameworks that people use really are distributed."""

import textwrap

import pytest

KERNEL_VARIABLES = {"CUDA_VISIBLE_DEVICES": ""}  # or prepare() in a plain cell would take a GPU
SETUP = """
from torch.utils.data import DataLoader
class Net(nn.Module):
    label = "mine"
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4))
        self.layers[4].weight = self.layers[3].weight
        self.unused = nn.Linear(1, 1)
    def forward(self, x): return self.layers(x)
    def loss(self, x): return self.layers(x).sin().square().mean()
torch.manual_seed(0)
model = Net().double()
loader = DataLoader(torch.randn(32, 4).double(), 8, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
model.loss(loader.dataset).backward(); optimizer.step(); optimizer.zero_grad()
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
def outcome():
    moments = [optimizer.state[each]["exp_avg"] for each in model.layers.parameters()]
    return model.state_dict(), moments, scheduler.get_last_lr(), model.unused.weight.grad is None
"""
LOOP = """
net, stepper, batches = nblaunch.prepare(model, optimizer, loader, shard={shard!r})
assert nblaunch.prepare(net, batches) == (net, batches) and nblaunch.unwrap(net) is model and net.label == "mine"
for epoch in range(3):
    for step, x in enumerate(batches):
        (net(x) - x.cos()).square().mean().backward()
        if step % 2:
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            stepper.step(); scheduler.step(); stepper.zero_grad()
"""


def check_same_as_plain(nb, setup, cell, flags="2 --cpu", tolerance=""):
    cell = textwrap.dedent(cell)
    nb.run(setup + cell + "\nplain = outcome()")
    nb.run(setup)
    shown = nb.run(f"%%distributed --each {flags}\n{cell}").text
    nb.run(f"torch.testing.assert_close(outcome(), plain, check_device=False, {tolerance})")
    assert "nblaunch:" not in shown and "Warning" not in shown and "[W" not in shown, shown


@pytest.mark.parametrize("shard", [None, "optimizer", "fsdp"])
def test_the_same_weights_as_a_plain_cell(nb, shard):
    check_same_as_plain(nb, SETUP, LOOP.format(shard=shard))
    assert nb.get("net is model, stepper is optimizer, batches is loader, type(model) is Net") == (True,) * 4
    assert nb.get("type(model.layers[1]) is nn.BatchNorm1d, model.layers[3].weight is model.layers[4].weight") == (
        True,
        True,
    )
    nb.run("import pickle\nassert b'fsdp' not in pickle.dumps(model) and b'nblaunch' not in pickle.dumps(model)")
    nb.run("before = model.layers[0].weight.clone()\nmodel(x).sin().sum().backward(); optimizer.step()")
    assert nb.get("torch.equal(before, model.layers[0].weight)") is False


@pytest.mark.parametrize("shard", [None, "optimizer", "fsdp"])
def test_mixed_precision(nb, shard):
    setup = SETUP.replace(".double()", "").replace(
        "AdamW(model.parameters(), eps=1e-4)", "AdamW(model.parameters(), eps=1)"
    )
    cell = f"""
        net, stepper, batches = nblaunch.prepare(model, optimizer, loader, shard={shard!r})
        for x in batches:
            with torch.autocast("cpu", torch.bfloat16):
                loss = (net(x).float() - x.cos()).square().mean()
            loss.backward(); stepper.step(); scheduler.step(); stepper.zero_grad()
    """
    check_same_as_plain(nb, setup, cell, tolerance="atol=2e-3, rtol=0")


def test_gradients_that_ddp_would_miss(nb):
    cell = """
        model.layers[0].requires_grad_(False)
        net, batches = nblaunch.prepare(model, loader)
        for step, x in enumerate(batches):
            model.layers[0].requires_grad_(step > 0)
            if step < 2:
                first, second = net(x).sin().mean(), net(x * 2).cos().mean()
                first.backward(); second.backward()
            else:
                net.loss(x).backward()
            optimizer.step(); optimizer.zero_grad()
    """
    check_same_as_plain(nb, SETUP, cell)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(nb, reentrant):
    setup = SETUP.replace(
        "def forward(self, x): return self.layers(x)",
        f"def forward(self, x): return torch.utils.checkpoint.checkpoint_sequential(self.layers[1:], 2, self.layers[0](x), use_reentrant={reentrant})",
    )
    check_same_as_plain(nb, "import torch.utils.checkpoint" + setup, LOOP.format(shard=None))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_subclass_of_batch_norm_sees_the_whole_batch(nb, compiled):
    layer = "class NormAndAct(nn.BatchNorm1d):\n    def forward(self, x): return super().forward(x).sin()"
    setup = layer + SETUP.replace("nn.BatchNorm1d(4)", "NormAndAct(4, momentum=None)")
    loop = LOOP.format(shard=None)
    if compiled:
        loop = loop.replace("for epoch in", "net = torch.compile(net, backend='aot_eager')\nfor epoch in")
    nb.run(setup + LOOP.format(shard=None) + "plain = outcome()")
    nb.run(setup)
    nb.run("%%distributed 2 --each" + loop)
    nb.run("torch.testing.assert_close(outcome(), plain)")
    assert nb.get("type(model.layers[1]) is NormAndAct")


def test_copies_of_a_prepared_model_are_plain(nb):
    nb.run(SETUP)
    nb.run("""
        %%distributed 2 --cpu --each --out plain
        import copy, pickle
        net = nblaunch.prepare(model)
        if rank == 0:
            twin = copy.deepcopy(net)
            twin(loader.dataset).sum().backward()
            plain = b"nblaunch" not in pickle.dumps(net), model.layers[0].weight.grad is None
    """)
    assert nb.get("plain") == (True, True)


def test_models_start_from_rank_zero_and_one_batch_for_all_is_pointed_out(nb):
    cell = nb.run("""
        %%distributed 2 --cpu --gather weight
        torch.manual_seed(rank)
        net = nblaunch.prepare(nn.Linear(1, 1))
        net(torch.ones(1)).backward()
        weight = net.weight.item()
    """)
    assert nb.get("weight[0] == weight[1]") and "same first batch" in cell.text


@pytest.mark.parametrize("shard", ["fsdp", "optimizer"])
def test_shards_are_joined_after_an_error_but_not_after_a_death(nb, shard):
    cell = f"""
        %%distributed 3 --cpu --each
        net, stepper = nblaunch.prepare(model, optimizer, shard={shard!r})
        net(torch.full([2], 1.0 + rank)).sum().backward(); stepper.step()
        dist.barrier()
        if rank == 1: FAULT
        dist.barrier()
    """
    nb.run(
        "model = nn.Linear(2, 2); nn.init.zeros_(model.weight)\noptimizer = torch.optim.SGD(model.parameters(), 1, 0.9)"
    )
    assert "still sharded" in nb.fail(cell.replace("FAULT", "os.abort()")).text
    assert nb.get(
        "type(model).__name__, len(optimizer.state), optimizer.param_groups[0]['params'][0] is model.weight"
    ) == ("Linear", 0, True)
    nb.run("nn.init.zeros_(model.weight); model.zero_grad()")
    nb.fail(cell.replace("FAULT", "1 / 0"))
    assert nb.get("model.weight.tolist(), optimizer.state[model.weight]['momentum_buffer'].tolist()") == (
        [[-2, -2]] * 2,
        [[2, 2]] * 2,
    )


def test_a_function_returns_a_model_that_it_sharded_itself(nb):
    nb.run("""
        def train():
            from torch.distributed.fsdp import fully_shard
            model = nn.Linear(3, 3); nn.init.ones_(model.weight)
            return fully_shard(model)
    """)
    assert (
        nb.get(
            "[(type(m).__name__, m.weight.sum().item()) for m in notebook_launcher(train, 2, accelerator='cpu', mode='each')]"
        )
        == [("Linear", 9)] * 2
    )


@pytest.mark.parametrize(
    "options",
    [
        "batch_size=10, shuffle=True, generator=torch.Generator().manual_seed(1), num_workers=1, persistent_workers=True",
        "batch_size=10, sampler=data.WeightedRandomSampler(torch.arange(41.), 41)",
        "batch_sampler=data.BatchSampler(data.SubsetRandomSampler(range(41)), 10, True)",
    ],
)
def test_training_loaders_keep_their_batches(nb, options):
    setup = f"from torch.utils import data\ntorch.manual_seed(0)\nloader = data.DataLoader(range(41), collate_fn=list, {options})\n"
    nb.run(setup + "plain = [list(loader), list(loader)]\n" + setup)
    nb.run(
        "%%distributed 2 --gather seen\nbatches = nblaunch.prepare(loader)\nseen = [list(batches), list(batches)], len(batches)"
    )
    (first, length), (second, _) = nb.get("seen")
    joined = [[a + b for a, b in zip(*epoch, strict=True)] for epoch in zip(first, second, strict=True)]
    padded = [[batch * 2 if len(batch) == 1 else batch for batch in epoch] for epoch in nb.get("plain")]
    assert joined == padded and length == len(padded[0])


def test_ranks_have_their_own_randomness_within_an_epoch_only(nb):
    nb.run("""
        class Noise:
            def __len__(self): return 2
            def __getitem__(self, i): return np.random.rand()
        loader = torch.utils.data.DataLoader(Noise(), 2, shuffle=True, num_workers=1, generator=torch.Generator())
    """)
    nb.run("""
        %%distributed 2 --gather during,after
        during = [(x.item(), torch.rand(1).item()) for x in nblaunch.prepare(loader)][0]
        after = torch.rand(1).item()
    """)
    assert nb.get("[a == b for a, b in zip(*during)], after[0] == after[1]") == ([False, False], True)


def test_evaluation_sees_each_sample_once(nb):
    nb.run("""
        import pandas as pd, datasets
        from torch.utils.data import DataLoader, TensorDataset
        ordered, shuffled = (DataLoader(range(11), 3, shuffle, collate_fn=list) for shuffle in (False, True))
        table, frame = datasets.Dataset.from_dict({"n": range(11)}), pd.DataFrame({"n": range(11)})
    """)
    nb.run("""
        %%distributed 3 --gather whole,parts,mixed
        ordered, shuffled = nblaunch.prepare(ordered, shuffled)
        with torch.no_grad():
            whole = sum(ordered, []), sorted(sum(shuffled, []))
        split = nblaunch.split
        parts = [
            list(split(range(11))), split(np.arange(11)).tolist(), sum(split(ordered), []), list(split(table)["n"]),
            split(frame).n.tolist(), [x.item() for x, in split(TensorDataset(torch.arange(11)))], split(i for i in range(11)),
        ]
        torch.manual_seed(rank)
        mixed = sum(split(shuffled), [])
    """)
    everything = list(range(11))
    assert nb.get("whole") == [(everything, everything)] * 3
    assert nb.get("[sum(each, []) for each in zip(*parts)], sorted(sum(mixed, []))") == ([everything] * 7, everything)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("prepare(DataLoader(range(9), 1, shuffle=True))", "A batch of 1 can't be divided among 2"),
        ("prepare(DataLoader(Stream(), 4), train=True)", "iterable dataset"),
        ("prepare(nn.Identity(), shard='zero')", "'fsdp' or 'optimizer'"),
        ("prepare(nn.Linear(1, 1 + rank))", "differ in shape"),
        ("prepare([1])", "not a list"),
        ("split({1, 2})", "sorted(items)"),
    ],
)
def test_what_cannot_be_spread_says_why(nb, call, cause):
    nb.run(
        "from torch.utils.data import DataLoader, IterableDataset\nclass Stream(IterableDataset):\n    def __iter__(self): yield 1"
    )
    assert cause in nb.fail(f"%%distributed 2 --cpu --each\nnblaunch.{call}").error
