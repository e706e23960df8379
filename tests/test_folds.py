import numpy as np
import pytest

from nblaunch import OptionError
from nblaunch.folds.results import FoldResults
from nblaunch.planning.hardware import Hardware
from nblaunch.planning.options import FoldOptions
from nblaunch.planning.places import places_for
from tests.test_planning import plan

COUNTED = """
def count(name):
    with open(name, "a") as file: file.write("x")
"""


def runs(nb, name):
    return len((nb.folder / str(name)).read_text())


def test_cross_validation_agrees_with_scikit_learn(nb):
    cell = nb.run("""
        from sklearn import datasets, linear_model, model_selection
        X, y = datasets.load_iris(return_X_y=True)
        cv = model_selection.StratifiedKFold(3, shuffle=True, random_state=0)
        def fit(split):
            train, valid = split
            model = linear_model.LogisticRegression(max_iter=500).fit(X[train], y[train])
            nblaunch.log(loss=1); print("fitted")
            return {"<score>": model.score(X[valid], y[valid]), "proba": model.predict_proba(X[valid])}
        (results := nblaunch.run_folds(fit, cv.split(X, y)))
    """)
    nb.run("""
        expected = model_selection.cross_val_predict(linear_model.LogisticRegression(max_iter=500), X, y, cv=cv, method="predict_proba")
        np.testing.assert_allclose(results.oof("proba"), expected, atol=1e-4)
        np.testing.assert_allclose([results.mean["<score>"], results.std["<score>"]], results.to_frame()["<score>"].agg(["mean", "std"]))
    """)
    assert "&lt;score&gt;" in cell.outputs[-1]["text/html"] and "[folds 0-2] fitted" in cell.text
    assert nb.get("sorted(row['fold'] for row in nblaunch.last_run().metrics), nblaunch.last_run().logs(2)") == (
        [0, 1, 2],
        "fitted\n",
    )


def test_folds_run_side_by_side_from_the_same_state_and_share_a_lock(nb):
    nb.run("""
        def fit(config):
            Path(f"up{config['n']}").touch()
            while not (os.path.exists("up0") and os.path.exists("up1")): time.sleep(0.01)
            with nblaunch.lock():
                os.mkdir("held"); time.sleep(0.02); os.rmdir("held")
            return torch.rand(1).item(), os.getpid(), nblaunch.all_reduce(config["n"])
        results = nblaunch.run_folds(fit, [{"n": n} for n in range(4)], num_workers=2, ranks_per_fold=2)
    """)
    draws, pids, sums = zip(*nb.get("list(results)"), strict=True)
    assert len(set(draws)) == 1 and len(set(pids)) == 4 and sums == (0, 2, 4, 6)
    assert nb.get("results.to_frame()['n'].tolist()") == [0, 1, 2, 3]


def test_crashes_timeouts_and_retries_keep_the_finished(nb):
    nb.run(
        COUNTED
        + """
def fit(k):
    count(str(k))
    with nblaunch.lock():
        if k == 1: os.abort()
    if k == 2: time.sleep(999)
    assert k != 3 or Path("3").read_text() == "xx"
    return k
"""
    )
    error = nb.fail("nblaunch.run_folds(fit, 5, retries=1, timeout=2)").error
    assert "folds 1-2 of 5 failed" in error and "SIGABRT" in error and "timeout" in error
    assert nb.get("list(nblaunch.last_run().results)") == [0, None, None, 3, 4]
    assert [runs(nb, k) for k in range(5)] == [1, 2, 2, 2, 1]


def test_an_interrupt_keeps_the_finished(nb):
    cell = nb.start("nblaunch.run_folds(lambda k: k and (Path('busy').touch(), time.sleep(999)), 3, num_workers=1)")
    cell.until(lambda: nb.exists("busy") and "queued" in cell.widgets)
    nb.interrupt()
    assert cell.finish().error_name == "KeyboardInterrupt" and "1 finished fold" in cell.error
    assert nb.get("list(nblaunch.last_run().results)") == [0, None, None]


IN_PLACE = """
import collections, pandas as pd
oof, t, scores, by_fold, seen = np.full(6, np.nan), torch.zeros(6), [], {}, set()
history, df = collections.defaultdict(list), pd.DataFrame({"a": 0.0, "s": list("abcdef")})
class CFG: best = [0, 0, 0]
total, votes, model = np.zeros(2), [0], nn.Linear(1, 1)
def fit(fold):
    rows = [fold, fold + 3]
    oof[rows] = t[rows] = df.loc[rows, "a"] = df.loc[rows, "new"] = fold + 1
    scores.append(fold); by_fold[fold] = [fold]; seen.add(fold); history["acc"].append(fold); CFG.best[fold] = 7
    total[:] += 1; votes[0] += 1; nn.init.constant_(model.bias, fold)
"""


@pytest.mark.parametrize("launch", ["nblaunch.run_folds(fit, 3);", "%%distributed --folds 3\nfit(fold)"])
def test_changes_in_place_are_merged_or_named(nb, launch):
    nb.run(IN_PLACE)
    text = nb.run(launch).text
    assert nb.get("oof.tolist(), t.tolist(), df.a.tolist(), df.new.tolist()") == ([1, 2, 3] * 2,) * 4
    assert nb.get("scores, by_fold, seen, dict(history), CFG.best") == (
        [0, 1, 2],
        {0: [0], 1: [1], 2: [2]},
        {0, 1, 2},
        {"acc": [0, 1, 2]},
        [7] * 3,
    )
    assert nb.get("total.tolist(), votes, sorted(nblaunch.last_run().changed)") == (
        [1, 1],
        [1],
        ["model", "total", "votes"],
    )
    assert "`total`" in text and nb.get("[each.bias.item() for each in nblaunch.last_run().changed['model']]") == [
        0,
        1,
        2,
    ]


def test_a_cell_by_fold(nb):
    nb.run("fold = 'mine'\ndef double(): return 2 * fold")
    cell = nb.run("%%distributed --folds 3 --gather score\nscore, other = double(), torch.tensor(fold)\n{'n': fold}")
    assert nb.get("score, fold, 'other' in globals(), [t.item() for t in nblaunch.last_run().results['other']]") == (
        [0, 2, 4],
        "mine",
        False,
        [0, 1, 2],
    )
    assert "mean" in cell.outputs[-1]["text/plain"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("abs, 0", "from 1 to"),
        ("abs, __import__('itertools').count()", "100,000"),
        ("abs, 2.5", "number or an iterable"),
        ("lambda: 0, 2", "too many positional"),
        ("abs, 2, num_processes=2", "num_workers or ranks_per_fold"),
        ("abs, 2, retry=1", "Did you mean retries"),
        ("abs, 2, resume='/proc/nowhere'", "can't be used"),
    ],
)
def test_bad_requests(nb, call, cause):
    assert cause in nb.fail(f"nblaunch.run_folds({call})").error


@pytest.mark.parametrize(
    ("hardware", "options", "devices"),
    [
        (Hardware(gpus=2), {}, [(0,), (1,)]),
        (Hardware(gpus=2), {"num_workers": 3}, [(0,), (1,), (0,)]),
        (Hardware(gpus=4), {"ranks_per_fold": 2}, [(0, 1), (2, 3)]),
        (Hardware(gpus=1), {"ranks_per_fold": 2}, [(0,)]),
        (Hardware(0, 4, 8), {}, [(0,), (1,), (2,), (3,)]),
        (Hardware(0, 8, 8), {"ranks_per_fold": 8}, [()]),
        (Hardware(), {}, [()] * 5),
    ],
)
def test_places(hardware, options, devices):
    assert [
        place.devices for place in places_for(plan(hardware), FoldOptions(**options), 5, hardware, cores=6)
    ] == devices


def test_a_tpu_chip_is_not_shared():
    with pytest.raises(OptionError, match="one process"):
        places_for(plan(Hardware(0, 1, 1)), FoldOptions(num_workers=2), 5, Hardware(0, 1, 1), cores=6)


def test_out_of_fold_predictions_of_repeated_and_incomplete_splits():
    splits = [([0, 3], [2, 1]), ([0, 3], [1]), ([0], np.array([False, True, False, False]))]
    np.testing.assert_equal(FoldResults([[5.0, 1.0], [2.0], None], splits).oof(), [np.nan, 1.5, 5, np.nan])
    assert FoldResults([["b", "x"], ["a"], ["a"]], splits).oof()[1:3].tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="2 validation rows"):
        FoldResults([[1.0], [2.0], None], splits).oof()
    with pytest.raises(ValueError, match="index pairs"):
        FoldResults([1], [0]).oof()
