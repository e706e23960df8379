"""What combines, what clashes, and what is said about it. Notebook and ranks share this interpreter."""

import textwrap
from unittest import mock

import pytest

from nblaunch.shipping import packer
from tests.differential.simulation import Keeping, Launching

pytestmark = pytest.mark.quick
IMPORTS = "import collections, functools, threading, numpy as np, pandas as pd, torch\nfrom torch import nn\n"


@pytest.fixture(autouse=True)
def _leave_this_process_loggers_alone():
    with mock.patch.object(packer, "read_logger_setups", list):
        yield


def notebook(setup, kind=Launching):
    made = kind()
    assert made.plain(IMPORTS + textwrap.dedent(setup)) is None
    made.get = lambda expression: eval(expression, {**made.namespace, "changed": made.changed})
    return made


def test_where_ranks_clash_the_first_stands_and_all_are_kept():
    nb = notebook("rows, table, listed, same = np.zeros(3), {}, [], []")
    nb.same(
        "rows[rank] = 1; rows[2] = 5 + rank; table[rank] = table['last'] = rank; listed.append(rank); same.append(1)"
    )
    assert nb.get("rows.tolist(), table, listed, same") == ([1, 1, 5], {0: 0, "last": 0, 1: 1}, [0], [1])
    assert nb.get("sorted(changed), changed['listed'], changed['rows'][1].tolist()") == (
        ["listed", "rows", "table"],
        [[0], [1]],
        [0, 1, 6],
    )
    assert len(nb.notes) == 1 and "`listed`, `rows`, `table`" in nb.notes[0]


def test_what_rank_zero_assigned_stands_though_it_changed_nothing():
    nb = notebook("""
        import argparse
        args, config = argparse.Namespace(rank=0, seed=5, is_main=True), {"local_rank": 0, "device": "cuda:0"}
        parts, counts = argparse.Namespace(a=0, b=0), {"a": 0, "b": 0}
    """)
    nb.same(
        "args.rank, args.seed, args.is_main = rank, 5 + rank, not rank; config.update(local_rank=rank, device=f'cuda:{rank}')"
    )
    assert nb.get("vars(args), config") == (
        {"rank": 0, "seed": 5, "is_main": True},
        {"local_rank": 0, "device": "cuda:0"},
    )
    nb.same("setattr(parts, 'ab'[rank], 1); counts['ab'[rank]] = rank")
    assert nb.get("vars(parts), counts") == ({"a": 1, "b": 1}, {"a": 0, "b": 1}) and len(nb.notes) == 1


@pytest.mark.parametrize("launch", ["folds", "split"])
def test_two_trainings_of_one_model_are_never_mixed(launch):
    nb = notebook("model = nn.Linear(2, 1); nn.init.zeros_(model.weight); nn.init.zeros_(model.bias)")
    getattr(nb, launch)("model.weight.data[0, worker] = 1; model.bias.data[0] = 1 + worker")
    assert nb.get("model.weight.tolist(), model.bias.item()") == (([[0, 0]], 0) if launch == "folds" else ([[1, 0]], 1))
    assert nb.get("[each.weight.tolist() for each in changed['model']]") == [[[1, 0]], [[0, 1]]]


def test_folds_that_clash_leave_that_place_alone():
    nb = notebook("state = {'best': 0, 'n': 0, 'flag': False}")
    nb.folds("state.update({'best': worker + 1, 'n': 1, 'flag': True, worker: 1})")
    assert nb.get("state, changed['state'][1]['best']") == ({"best": 0, "n": 1, "flag": True, 0: 1, 1: 1}, 2)
    assert len(nb.notes) == 1 and "`state`" in nb.notes[0]


def test_equal_changes_by_folds_count_once_and_are_named():
    nb = notebook("total = np.zeros(2)")
    nb.folds("total[:] += 1")
    assert nb.get("total.tolist()") == [1, 1] and "counts once" in nb.notes[0]


FRAMES = {
    "a column of arrays": ("df['v'] = [np.zeros(2)] * 2", "df.at[worker, 'v'] = np.ones(2) + worker", "[each.tolist() for each in df.v]"),
    "a column that changes type": ("", "df['n'] = df['n'].astype(float); df.loc[worker, 'n'] = 0.5", "df.n.tolist(), str(df.n.dtype)"),
    "a new column of text": ("", "df.loc[worker, 's'] = 'ab'[worker]", "df.to_dict()"),
    "a column for each": ("", "df[f'fold{worker}'] = worker", "df.to_dict(), list(df)"),
    "a row for each": ("", "df.loc[10 + worker] = worker", "df.to_dict(), list(df.index)"),
    "categories": ("df['c'] = pd.Categorical(['u', 'u'], ['u', 'v'])", "df.loc[worker, 'c'] = 'v'", "list(df.c), str(df.c.dtype)"),
    "a series": ("df = df.n * 1.0", "df.iloc[worker] = 7", "df.to_dict(), df.name"),
    "repeated labels": ("df.index = [0, 0]", "df.iloc[worker, 0] = 7", "df.n.tolist()"),
}  # fmt: skip


@pytest.mark.parametrize("name", FRAMES)
def test_frames(name):
    setup, code, check = FRAMES[name]
    plain, nb = (notebook(f"df = pd.DataFrame({{'n': [1, 2]}})\n{setup}") for _ in range(2))
    assert plain.plain(f"for worker in 0, 1: {code}") is None and nb.folds(code) is None
    assert nb.get(check) == plain.get(check) and not nb.notes


GUARDED = """
class Guarded:
    def __init__(self): self.lock, self.rows = threading.Lock(), []
    def __getstate__(self): return {"rows": self.rows}
    def __setstate__(self, state): self.__init__(); self.rows = state["rows"]
guarded = Guarded(); lock = guarded.lock
"""


def test_an_object_that_rebuilds_its_lock():
    nb = notebook(GUARDED)
    nb.folds("guarded.rows.append(worker)")
    nb.same("guarded.rows = [*guarded.rows, 2]")
    assert nb.get("guarded.rows, guarded.lock is lock") == ([0, 1, 2], True) and not nb.notes


def test_a_function_changes_nothing_and_keeps_its_version():
    nb = notebook("""
        class Log:
            def __init__(self): self._rows = []
            def add(self, row): self._rows.append(row)
        def counter():
            counts = [0]
            return lambda: counts.__setitem__(0, 1)
        log, count = Log(), counter()
        add = functools.partial(log.add, 5)
    """)
    nb.function("add(); count()")
    assert nb.get("log._rows, changed['log']._rows, changed['counts']") == ([], [5], [1]) and "`log`" in nb.notes[0]


def test_a_background_run_never_overwrites_the_notebook():
    nb = notebook("rows, model, old, n = np.zeros(2), nn.Linear(1, 1), [], 0")
    nb.start("rows[:] = 1; model.bias.data.fill_(1); model.weight.data.fill_(1); old.append(1); n = 1; new = 1")
    nb.plain("rows[0] = 2; model.bias.data.fill_(2); weight = model.weight.item(); old = []; n = 2")
    nb.wait()
    assert nb.get("rows.tolist(), model.bias.item(), model.weight.item() == weight, old, n, new") == (
        [2, 0],
        2,
        True,
        [],
        2,
        1,
    )
    assert nb.get("changed['rows'].tolist(), changed['model'].bias.item(), changed['old'], changed['n']") == (
        [1, 1],
        1,
        [1],
        1,
    )


@pytest.mark.parametrize("kind", [Launching, Keeping])
def test_hooks_on_tensors_come_back_and_can_be_removed(kind):
    nb = notebook("w = torch.ones(1, requires_grad=True); first = w.register_hook(lambda grad: grad * 2)", kind)
    nb.same("second = w.register_hook(lambda grad: grad * 3)")
    nb.plain("w.sum().backward(); seen = w.grad.item(); second.remove(); w.grad = None; w.sum().backward()")
    assert nb.get("seen, w.grad.item()") == (6, 2)


def test_what_cannot_come_back_leaves_a_working_object_as_it_was():
    nb = notebook("""
        class Reader:
            handle, reads = None, 0
            def read(self): self.handle, self.reads = self.handle or threading.Lock(), self.reads + 1
        reader = Reader()
    """)
    nb.same("reader.read()")
    assert nb.get("reader.handle, reader.reads") == (None, 1) and "reader.handle" in nb.notes[0]
