"""Each case is run as a plain cell and under %%distributed, and must leave the same notebook."""

import textwrap

import pytest

# name: (an earlier cell, the cell, what to compare afterwards)
CASES = {
    "globals through helpers and class bodies": (
        "calls, WIDTH = 0, 3\ndef count():\n    global calls\n    calls += 1\n    class Local:\n        w = WIDTH\n    return Local.w + offset",
        "offset = 5\nx = count()",
        "x, calls",
    ),
    "closures keep sharing": (
        "def make():\n    n = 0\n    def bump():\n        nonlocal n\n        n += 1\n    return bump, lambda: n\nbump, read = make()",
        "bump(); bump()\nx = read()",
        "x, read()",
    ),
    "names held in strings": (
        "class A: pass\nsize, name = 4, 'A'",
        "x = eval('size + 1'), type(globals()[name]()).__name__",
        "x",
    ),
    "an old unpicklable value that the cell rebinds": (
        "guard = other = threading.Lock()\ndef read(): return other",
        "for guard in range(3): pass\nother = 2\nx = guard + read()",
        "x, guard, other",
    ),
    "deleting": ("gone, kept = threading.Lock(), 1", "del gone\nif False: del kept", "'gone' in globals(), kept"),
    "functions and classes made in the cell": (
        "factor = 2",
        "import math\ndef scaled(x): return math.floor(x * factor)\nclass Box:\n    def size(self): return factor\nbox = Box()",
        "(factor := 10), scaled(1.55), box.size(), type(box) is Box",
    ),
    "settings class": (
        "class CFG:\n    lr, folds = 0.1, [0]\n    def rate(): return CFG.lr",
        "CFG.lr = 0.5\nCFG.folds.append(1)\nCFG.best = 9",
        "CFG.rate(), CFG.folds, CFG.best",
    ),
    "dataclasses, enums, slots and named tuples": (
        """
        import dataclasses, enum, typing
        class Mode(enum.Enum):
            A, B = 1, 2
        @dataclasses.dataclass(slots=True)
        class Slim:
            mode: Mode = Mode.A
            sizes: list = dataclasses.field(default_factory=list)
        class Pair(typing.NamedTuple):
            left: Slim
            right: int
        pair = Pair(Slim(), 1)
        """,
        "pair.left.mode = Mode.B\npair.left.sizes.append(2)\nnew = Pair(Slim(), 3)",
        "pair.left == Slim(Mode.B, [2]), type(new) is Pair, new.left.mode is Mode.A, dataclasses.asdict(new.left)['sizes']",
    ),
    "pydantic": (
        "import pydantic\nclass Config(pydantic.BaseModel):\n    lr: float = pydantic.Field(0.1, gt=0)\nconfig = alias = Config()",
        "config.lr = 2\nother = Config(lr='3')",
        "alias.lr, other.lr, type(other) is Config, sorted(alias.model_fields_set)",
    ),
    "cached functions": (
        """
        import functools
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        class Lazy:
            @functools.cached_property
            def value(self): return 7
        @functools.singledispatch
        def show(x): return "other"
        show.register(int, lambda x: "int")
        lazy = Lazy()
        """,
        "x = fib(60), lazy.value, show(1), show('')",
        "x, vars(lazy)",
    ),
    "containers": (
        """
        import collections as c, array
        boxes = [c.OrderedDict(a=1, b=2), c.defaultdict(list), c.Counter("aab"), c.deque([1], 2), {1}, bytearray(b"a"), array.array("i", [1]), {"x": 1, "y": 2}]
        same = list(boxes)
        """,
        """
        boxes[0].move_to_end("a"); boxes[1]["k"].append(1); boxes[2].update("bb"); boxes[3].extend([2, 3])
        boxes[4].add(2); boxes[5] += b"b"; boxes[6][0] = 5; boxes[7]["x"] = boxes[7].pop("x")
        """,
        "repr(same)",
    ),
    "a dict that is its own attributes": (
        "class Attrs(dict):\n    def __init__(self, **k):\n        super().__init__(k); self.__dict__ = self\ncfg = Attrs(lr=1)",
        "cfg.lr = 2\nx = cfg['lr']\nnew = Attrs(a=1)",
        "x, cfg['lr'], cfg.lr, vars(new) is new",
    ),
    "objects with their own pickling": (
        """
        class Copies:
            def __init__(self): self.items, self.guard = [], threading.Lock()
            def __getstate__(self): return {"items": list(self.items)}
            def __setstate__(self, state): self.items, self.guard = state["items"], threading.Lock()
        class Rebuilt:
            def __init__(self, items): self.items = list(items)
            def __reduce__(self): return Rebuilt, (tuple(self.items),)
        a, b = Copies(), Rebuilt([])
        unseen = [a, b]
        """,
        "a.items.append(1); b.items.append(2)",
        "[each.items for each in unseen]",
    ),
    "iterators and generators of random numbers": (
        """
        import random, io
        held = {"text": io.StringIO(), "it": iter([1, 2, 3]), "sq": (map(abs, [-1, -2]),)}
        a, b, c, d = random.Random(1), np.random.default_rng(2), np.random.RandomState(3), torch.Generator().manual_seed(4)
        def draw(): return a.random(), b.random(), c.rand(), torch.rand(1, generator=d).item(), next(held["it"]), next(held["sq"][0])
        """,
        "x = draw(); held['text'].write('hi')",
        "x, draw(), held['text'].getvalue()",
    ),
    "the global generators": (
        "import random\nfrom random import randint\nrandom.seed(1); np.random.seed(2); torch.manual_seed(3)\nroll = np.random.rand\ndef draw(): return randint(0, 10**9), roll(), torch.rand(1).item()",
        "x = draw()\nrandom.seed(5); np.random.seed(6)\ny = draw()",
        "x, y, draw()",
    ),
    "views": (
        "a = np.arange(6000.).reshape(60, 100)\nt = torch.from_numpy(a)\nrow, back, wide = a[3], a[::-2, 1], t[0, :1].expand(4)\nunsent = a[3, :2]",
        "row += 1; t[0] -= 7; back *= 2\nx = a.sum(), wide.tolist()\nnew, newer = t[5], a.T[2]",
        "float(x[0]), x[1], float(a.sum()), unsent.tolist(), new.data_ptr() == t[5].data_ptr(), np.shares_memory(newer, a)",
    ),
    "a large array": (
        "big = np.zeros(2_000_000)\nsame = np.ones(2_000_000)",
        "big[1_500_000] = same[7]",
        "float(big.sum())",
    ),
    "rebinding a tensor's data leaves its old memory": (
        "p = nn.Parameter(torch.ones(3))\nold = p.data",
        "p.data = p.data.double() * 2",
        "p.tolist(), str(p.dtype), old.tolist()",
    ),
    "kinds of tensor and array": (
        """
        half, sparse, empty = torch.ones(3, dtype=torch.bfloat16), torch.eye(3).to_sparse(), torch.empty(0, 2)
        byte, conj = torch.ones(2).to(torch.float8_e4m3fn), torch.tensor([1j]).conj()
        words, objects, records = np.array(["a", "bc"]), np.array([[], None], object), np.zeros(2, [("n", "i4")])
        masked, scalar, dates = np.ma.array([1, 2], mask=[0, 1]), np.array(1.0), np.array(["2020-01-01"], "M8[D]")
        aliases = half, objects, masked, scalar
        """,
        """
        half += 1; words[0] = "zz"; objects[1] = 5; objects[0].append(1); records["n"] = 4; masked[0] = 9; scalar += 1; dates += 1
        x = (sparse * 2).to_dense().sum().item(), tuple(empty.shape), byte.float().tolist(), conj.imag.item()
        """,
        "x, repr((aliases, words, records, dates))",
    ),
    "memory-mapped files": (
        "np.save('m.npy', np.arange(10.))\nm = np.load('m.npy', mmap_mode='r+')\ntail = m[4:]",
        "tail[0] = -1\nx = type(tail).__name__, os.path.basename(tail.filename), float(m[4])",
        "x, float(np.load('m.npy')[4])",
    ),
    "training with a scheduler, tied weights, buffers and hooks": (
        """
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3))
        model[3].weight = model[0].weight
        model[0].bias.register_hook(lambda grad: grad + 1)
        optimizer, steps = torch.optim.AdamW(model.parameters()), []
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        def step():
            optimizer.zero_grad(); model(torch.randn(4, 3)).square().sum().backward(); optimizer.step(); scheduler.step()
        """,
        "import warnings\nwith warnings.catch_warnings():\n    warnings.simplefilter('error')\n    step(); step()\nmodel[1].weight.requires_grad_(False)\nmodel.eval();",
        "model[0].weight.grad.tolist(), step(), {k: v.tolist() for k, v in model.state_dict().items()}, model.training, len(steps), model[3].weight is model[0].weight",
    ),
    "model surgery": (
        "torch.manual_seed(0)\nmodel = nn.Sequential(nn.LazyLinear(2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.LSTM(2, 2))",
        "model(torch.ones(1, 3))\nmodel.append(nn.Identity()); model.double(); model.note = 'hi'",
        "model[:3](torch.ones(1, 3).double())[0].tolist(), len(model), model.note, type(model[0]).__name__",
    ),
    "decorated, scripted and compiled code": (
        """
        torch.manual_seed(0)
        @torch.no_grad()
        def quiet(): return torch.is_grad_enabled(), SHIFT
        @torch.jit.script
        def twice(x: torch.Tensor): return 2 * x
        @torch.compile(backend="eager", fullgraph=True)
        def shifted(x): return x + SHIFT
        SHIFT, scripted, compiled = 1, torch.jit.script(nn.Linear(1, 1)), torch.compile(nn.Linear(1, 1), backend="eager")
        optimizer = torch.optim.SGD([*scripted.parameters(), *compiled.parameters()], lr=1)
        """,
        "SHIFT = 2\ncompiled(scripted(shifted(twice(torch.ones(1))))).backward(); optimizer.step()\nx = quiet()",
        "x, scripted(torch.ones(1)).item(), compiled(torch.ones(1)).item()",
    ),
    "loaders with workers, and torch.save": (
        """
        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, i): return i * i
        class Net(nn.Linear): pass
        net = Net(1, 1)
        loader = torch.utils.data.DataLoader(Squares(), 2, num_workers=1, collate_fn=lambda b: sum(b))
        """,
        "x = list(loader)\ntorch.save(net, 'net.pt')",
        "x, type(torch.load('net.pt', weights_only=False)) is Net",
    ),
    "data frames": (
        "import pandas as pd\ndf = alias = pd.DataFrame({'a': [1., 2.], 's': ['x', 'y'], 'c': pd.Categorical(['u', 'v'])})\nlazy, column = df.rename(columns={'s': 't'}), df['a'].copy()",
        "df.loc[0, 'a'] = 9; df['n'] = 1; column[1] = 0\nx = lazy.a.tolist()",
        "x, alias.to_dict(), lazy.to_dict(), column.tolist()",
    ),
    "a write to a frame's block alone": (
        "import pandas as pd\ndf = pd.DataFrame(np.zeros((3000, 2)))\nunsent = df.rename(columns=str)",
        "df.iloc[5, 0] = 1",
        "float(df.sum().sum()), float(unsent.sum().sum())",
    ),
    "scikit-learn": (
        "from sklearn.ensemble import RandomForestRegressor\nforest = alias = RandomForestRegressor(3, random_state=0)",
        "forest.fit([[0], [1], [2]], [0, 1, 4]);",
        "alias.predict([[2]]).tolist()",
    ),
    "closed files, bars and caught errors": (
        "from tqdm.auto import tqdm\nclass Odd(Exception):\n    def __init__(self, a, b): super().__init__(f'{a}+{b}')",
        "with open('f', 'w') as f: f.write('x')\nfor i in (bar := tqdm(range(3))): pass\nerror = Odd(1, 2)",
        "f.closed, i, str(error), type(error) is Odd",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_same_as_a_plain_cell(nb, name):
    setup, cell, check = map(textwrap.dedent, CASES[name])
    nb.run(setup)
    nb.run(cell)
    expected = nb.get(check)
    nb.run(setup + "\nx = None")
    shown = nb.run("%%distributed 1 --cpu\n" + cell).text
    assert nb.get(check) == expected
    assert "nblaunch:" not in shown
