"""Folds that were saved are reused while all that they read is the same, and never otherwise."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.test_folds import COUNTED, IN_PLACE, runs

RESUMED = (
    COUNTED
    + """
import dataclasses, pandas as pd, helpers
@dataclasses.dataclass
class Score:
    value: float
RATE, NAMES, FRAME, model = 10, {"a", "b", "c", "d"}, pd.DataFrame({"s": ["x", "y"]}), nn.Linear(1, 1)
nn.init.ones_(model.weight); nn.init.ones_(model.bias)
def fit(k):
    count(str(k))
    while k == 2 and os.path.exists("stuck"): time.sleep(0.05)
    class Local: pass
    return Score(k * RATE + len(NAMES) + len(FRAME) + helpers.shift() + model.bias.item() * (k in {0, 1, 2, "z"}))
"""
)


def test_resume_after_a_killed_kernel(new_notebook, tmp_path):
    (tmp_path / "helpers.py").write_text("def shift(): return 0")
    (tmp_path / "stuck").touch()
    first = new_notebook(PYTHONHASHSEED="1")
    first.run(RESUMED)
    first.start("nblaunch.run_folds(fit, 3, num_workers=1, resume='cv')").until(lambda: first.exists("2"))
    first.process.kill()
    (tmp_path / "stuck").unlink()

    (tmp_path / "helpers.py").write_text("# a comment\ndef shift(): return 0")
    nb = new_notebook(PYTHONHASHSEED="2")
    nb.run("# a comment\n\n" + RESUMED.replace("    count(str", "    # another\n    count(str"))
    again = "out = nblaunch.run_folds(fit, {}, resume='cv')"
    assert "Reused from" in nb.run(again.format(3)).text
    assert nb.get("out == [Score(7), Score(17), Score(27)]") and [runs(nb, k) for k in range(3)] == [1, 1, 2]
    nb.run(again.format("[1, 5, 1]"))
    assert nb.get("out[0] == out[2] == Score(17)") and (runs(nb, 1), runs(nb, 5)) == (2, 1)

    changes = {
        "RATE = 7": "`RATE`",
        "FRAME.loc[0, 's'] = 'z'": "`FRAME`",
        "nn.init.zeros_(model.weight)": "`model`",
        "Path('helpers.py').write_text('def shift(): return 100')": "helpers.py",
        "def count(name): open(name, 'a').write('y')": "`count`",
    }
    for number, (change, named) in enumerate(changes.items()):
        nb.run(change)
        assert f"Changed since: {named}" in nb.run(again.format(1)).text and runs(nb, 0) == 2 + number
    assert len(list(tmp_path.glob("cv/*/*.zip"))) == 5 + len(changes)


AGAIN = "out = nblaunch.run_folds(fit, 1, resume={!r})"
# A setup, the fold's value, a change, what the note names, and the value then.
INPUTS = {
    "a module that only the fold imports": (
        "Path('lazy.py').write_text('N = 1')", "__import__('lazy').N", "Path('lazy.py').write_text('N = 200')", "lazy.py", 200,
    ),
    "a relative import": (
        "os.mkdir('kit'); Path('kit/deep.py').write_text('N = 1')\n"
        "Path('kit/__init__.py').write_text('def n():\\n    from .deep import N\\n    return N')\nimport kit",
        "kit.n()", "Path('kit/deep.py').write_text('N = 200')", "deep.py", 200,
    ),
    "a setting inside a module": (
        "Path('knobs.py').write_text('class CFG:\\n    n = 1\\ndef turn(): CFG.n = 5')\nimport knobs",
        "knobs.CFG.n", "knobs.turn()", "knobs.CFG.n", 5,
    ),
    "a mapped file": (
        "X = np.memmap('x', 'i8', 'w+', shape=1); X[0] = 1; status = os.stat('x')",
        "int(X[0])", "X[0] = 2; os.utime('x', ns=(status.st_atime_ns, status.st_mtime_ns))", "the content of", 2,
    ),
    "a variable": ("os.environ.pop('KNOB', 0)", "int(os.getenv('KNOB', 1))", "os.environ['KNOB'] = '2'", "$KNOB", 2),
    "the default dtype": (
        "", "torch.ones(1).itemsize // 4", "torch.set_default_dtype(torch.float64)", "default dtype", 2,
    ),
    "the folder": (
        "os.mkdir('v2'); Path('n').write_text('1'); Path('v2/n').write_text('2')",
        "int(Path('n').read_text())", "os.chdir('v2')", "working folder", 2,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", INPUTS)
def test_a_change_to_what_a_fold_read_is_noticed(nb, name):
    setup, value, change, named, expected = INPUTS[name]
    again = AGAIN.format(str(nb.folder / "cv"))
    nb.run(f"{setup}\ndef fit(k): return {value}\n{again}\nos.environ['UNREAD'] = {name!r}")
    assert "Reused" in nb.run(again).text and nb.get("out[0]") == 1
    nb.run(change)
    text = nb.run(again).text
    nb.run("torch.set_default_dtype(torch.float32)")
    assert nb.get("out[0]") == expected and named in text and len(list(nb.folder.glob("cv/*/*.zip"))) == 2


CHANGED = "oof.tolist(), t.tolist(), df.to_dict(), scores, by_fold, seen, dict(history), CFG.best, total.tolist()"


def test_reused_folds_change_the_notebook_as_they_did_when_they_ran(nb):
    nb.run(IN_PLACE + "    items.append(fold); by_fold[fold].append(shared)")
    nb.run("items, shared = [], []\nnblaunch.run_folds(fit, 3);")
    expected = nb.get(CHANGED)
    for count, reused in ((2, ""), (3, "folds 0-1"), (3, "folds 0-2")):
        nb.run("torch.manual_seed(0)" + IN_PLACE + "    items.append(fold); by_fold[fold].append(shared)")
        assert reused in nb.run(f"items, shared = [], []\nnblaunch.run_folds(fit, {count}, resume='cv');").text
        assert count == 2 or nb.get(CHANGED) == expected
    assert nb.get("by_fold[0][1] is shared, [each.bias.item() for each in nblaunch.last_run().changed['model']]") == (
        True,
        [0, 1, 2],
    )


def test_a_fold_is_saved_even_if_one_of_its_changes_cannot_be(nb):
    setup = """
        class Tag: pass
        tags, weight = {Tag()}, torch.ones(1, requires_grad=True); weight.backward()
        def fit(k): weight.backward(); next(iter(tags)).seen = True; return 5
        out = nblaunch.run_folds(fit, 1, resume="cv")
    """
    assert "nblaunch:" not in nb.run(setup).text
    text = nb.run(setup).text
    assert "Reused" in text and "also changed a Tag, and" in text and nb.get("out[0]") == 5


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"spam", b"scam")])
def test_a_damaged_file_is_named_and_set_aside(nb, damage):
    nb.run("def fit(k): return 'spam'\n" + AGAIN.format("cv"))
    (path,) = nb.folder.glob("cv/*/*.zip")
    path.write_bytes(damage(path.read_bytes()))
    assert "damaged" in nb.run(AGAIN.format("cv")).text
    assert nb.get("out[0]") == "spam" and len(list(nb.folder.glob("cv/*/*.damaged-*"))) == 1


SAMPLES = Path(__file__).parent / "samples"


def open_sample(nb, name):
    shutil.copytree(SAMPLES / name, nb.folder / "cv")
    if nb.get("sys.version_info[:2]") != (3, 11):
        pytest.skip("code is known by its bytecode, and the samples are from Python 3.11")
    nb.run((SAMPLES / f"{name}.py.txt").read_text())
    text = nb.run("out = nblaunch.run_folds(fit, 2, resume='cv')").text
    assert "cv: folds 0-1 of" in text and not nb.exists("ran")


def test_a_folder_of_format_1_opens(nb):
    archives = map(zipfile.ZipFile, SAMPLES.glob("resume-format-1/*/*.zip"))
    assert sorted(pickle.loads(each.read("value.pickle"))["k"] for each in archives) == [0, 1]
    open_sample(nb, "resume-format-1")
    assert nb.get("[(each['array'].tolist(), each['tensor'].tolist()) for each in out]") == [
        ([k, k],) * 2 for k in (0, 1)
    ]
    assert "Changed since: `OFFSET`" in nb.run("OFFSET += 1\nnblaunch.run_folds(fit, 2, resume='cv');").text


@pytest.mark.parametrize("version", [1, 2])
def test_the_changes_in_a_saved_folder_are_applied(nb, version):
    open_sample(nb, f"resume-format-{version}-changes")
    assert nb.get("oof.tolist(), t.tolist(), scores, by_fold, seen, dict(history), CFG.best, vars(log)") == (
        *([1, 2], [1, 2], [0, 1], {0: "x", 1: "x"}, {0, 1}, {"acc": [0, 1]}, [7, 7]),
        {"rows": [0, 1]},
    )
    assert nb.get("[each.bias.item() for each in nblaunch.last_run().changed['model']], model.bias.item()") == (
        [1, 2],
        0,
    )


def test_a_folder_of_a_later_format_is_refused(nb):
    (nb.folder / "cv" / "0").mkdir(parents=True)
    (nb.folder / "cv" / "0" / "inputs.json").write_text(json.dumps({"format": 3, "inputs": {}}))
    assert "newer nblaunch" in nb.fail("nblaunch.run_folds(abs, 2, resume='cv')").error
