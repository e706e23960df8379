"""What is shown while a run lasts, and what the saved notebook keeps."""

import json
import math
import random
import xml.etree.ElementTree as ElementTree

import pytest

from nblaunch.run.curves import Curve
from nblaunch.run.screen import Line, Screen
from nblaunch.view import ansi, chart
from nblaunch.view.merge import merge

WIDGET = "application/vnd.jupyter.widget-view+json"
WAIT = "while not os.path.exists('go'): time.sleep(0.02)"


def release(nb, cell):
    (nb.folder / "go").touch()
    return cell.finish()


def test_logs_are_live_in_a_widget_and_saved_without_it(nb):
    cell = nb.start(
        f"print('before')\ndef job():\n    print('own', nblaunch.rank()); print('<b>common')\n    {WAIT}\nnotebook_launcher(job, 2);"
    )
    cell.until(lambda: all(text in cell.widgets for text in ("own 0", "own 1", "&lt;b&gt;common")))
    assert any(WIDGET in data for data in cell.outputs)
    release(nb, cell)
    assert not any(WIDGET in data for data in cell.outputs) and "<b>common" not in cell.widgets
    assert (
        cell.text.startswith("before")
        and "[rank 1] own 1\n" in cell.text
        and cell.text.count("[ranks 0-1] <b>common") == 1
    )
    kinds = [kind for kind, _ in cell.messages]
    assert kinds.count("comm_open") == kinds.count("comm_close")


def test_every_kind_of_output_is_captured(nb):
    nb.run(r"""
        %%distributed 2
        import ctypes, logging, subprocess, warnings
        print(f"print-{rank} 训练"); logging.warning(f"logging-{rank}"); warnings.warn(f"warning-{rank}")
        os.write(2, b"raw-%d\xff\n" % rank); subprocess.run(["echo", f"child-{rank}"])
        ctypes.CDLL(None).printf(b"native-%d", rank); print(f"unfinished-{rank}", end="")
    """)
    log = nb.get("nblaunch.last_run().logs(1)")
    assert all(f"{kind}-1" in log for kind in ("print", "logging", "warning", "raw", "child", "native", "unfinished"))
    assert "训练" in log and "print-0" not in log


def test_a_flood_is_cut_on_screen_and_whole_in_the_log(nb):
    cell = nb.run("%%distributed 2\nfor i in range(100_000): print(rank, i)")
    assert len(json.dumps(cell.outputs)) < 200_000 and "lines not shown" in cell.text
    assert all(f"[rank {rank}] {rank} {i}\n" in cell.text for rank in (0, 1) for i in (0, 99_999))
    assert nb.get("nblaunch.last_run().logs(1) == ''.join(f'1 {i}\\n' for i in range(100_000))")


def test_bars_of_every_flavour_keep_their_last_state(nb):
    nb.run("from tqdm.notebook import tqdm as widget_bar\nfrom tqdm.auto import trange")
    cell = nb.run("""
        %%distributed 1
        for _ in widget_bar(range(3), desc="outer", mininterval=0):
            for _ in trange(7, desc="inner", leave=False, mininterval=0): pass
        print("after")
    """)
    lines = [line for line in cell.text.splitlines()[1:] if line]
    assert len(lines) == 2 and lines[0].startswith("outer: 100%") and lines[1] == "after"


def test_figures_and_displays_are_saved_in_order(nb):
    cell = nb.start(f"""
        %%distributed 2
        import matplotlib.pyplot as plt, pandas as pd
        if rank == 1:
            print("first"); plt.plot([1]); plt.show(); print("second")
            handle = display("old", display_id=True); handle.update(pd.DataFrame({{"score": [1]}}))
            {WAIT}
            plt.plot([2])
    """)
    release(nb, cell.until(lambda: "<th>score" in str(cell.outputs)))
    kinds = [
        data["text/plain"] if len(data) == 1 else next(k for k in data if k != "text/plain")
        for data in cell.outputs[1:]
    ]
    assert kinds == [
        "[rank 1] first\n[rank 1]",
        "image/png",
        "[rank 1] second\n[rank 1]",
        "text/html",
        "[rank 1]",
        "image/png",
    ]


def test_clear_output_clears_only_the_run(nb):
    cell = nb.run("""
        from IPython.display import clear_output
        print("mine")
        def job():
            for i in range(300):
                clear_output(wait=True); print("step", i); display(f"frame {i}")
        notebook_launcher(job, 1);
    """)
    assert "mine" in cell.text and cell.text.count("step") == cell.text.count("frame") == 1 and "frame 299" in cell.text


def test_metrics_are_kept_and_drawn(nb):
    cell = nb.run(
        "%%distributed 2\nfor i in range(50): nblaunch.log(**{'<loss>': torch.tensor(i + rank)})\nnblaunch.log(100, acc=np.nan)"
    )
    assert nb.get(
        "[(row['step'], row['<loss>']) for row in nblaunch.last_run().metrics if row['rank'] == 1 and '<loss>' in row]"
    ) == [(i, i + 1) for i in range(50)]
    image = next(data["image/svg+xml"] for data in cell.outputs if "image/svg+xml" in data)
    assert {"<loss>", "✕ NaN", "rank 1"} <= {element.text for element in ElementTree.fromstring(image).iter()}
    assert "one number" in nb.fail("%%distributed 1\nnblaunch.log(loss=torch.ones(2))").error


def test_log_takes_a_step_or_a_dict_first(nb):
    nb.run("%%distributed 1\nnblaunch.log(5, a=1); nblaunch.log({'train/b': 2}); nblaunch.log({'c': 3}, step=9)")
    assert nb.get("nblaunch.last_run().metrics") == [
        {"rank": 0, "step": 5, "a": 1},
        {"rank": 0, "step": 6, "train/b": 2},
        {"rank": 0, "step": 9, "c": 3},
    ]


def test_a_batch_run_prints_live_lines(nb):
    nb.run("os.environ['KAGGLE_KERNEL_RUN_TYPE'] = 'Batch'")
    cell = nb.start(f"%%distributed 2\nprint('epoch', rank)\n{WAIT}")
    release(nb, cell.until(lambda: "[rank 1] epoch 1" in cell.text))
    nb.run("del os.environ['KAGGLE_KERNEL_RUN_TYPE']")
    assert cell.widgets == "[]"


def shown(*chunks):
    screen = Screen(100)
    for chunk in chunks:
        screen.feed(chunk, 1)
    screen.close()
    return [line.text for line in screen.lines_from(0, 100)]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("a\n\nb\r\nc", ["a", "", "b", "c"]),
        ("\r10%\r20%  \ndone\n", ["20%", "done"]),
        ("ab\bc\n", ["ac"]),
        ("\router\n\rinner\x1b[A\n\r     \x1b[A\router 2\nend\n", ["outer 2", "end"]),
        ("\x1b[?25lone\r\x1b[2K\x1b[31mtwo\x1b[0m\n", ["\x1b[31mtwo\x1b[0m"]),
    ],
)
def test_a_screen_is_like_a_terminal_however_the_text_is_cut(text, lines):
    for cut in range(len(text)):
        assert shown(text[:cut], text[cut:]) == lines


@pytest.mark.parametrize("seed", range(50))
def test_merging_keeps_each_ranks_lines_in_order(seed):
    chance = random.Random(seed)
    lines = {
        rank: [Line(at + chance.random(), chance.choice("abc")) for at in range(chance.randrange(9))]
        for rank in range(4)
    }
    entries = merge(lines)
    for rank, own in lines.items():
        assert [entry.text for entry in entries if rank in entry.ranks] == [line.text for line in own]
    assert len(merge(dict.fromkeys(range(4), lines[0]))) == len(lines[0])


def test_colours_become_styles_and_all_else_is_escaped():
    text = ansi.to_html('\x1b[1;38;2;1;2;3m<a href="x">\x1b[22;39m&\x07')
    assert text == '<span style="font-weight:bold;color:rgb(1,2,3)">&lt;a href=&quot;x&quot;&gt;</span>&amp;'


def test_thinning_keeps_spikes_ends_and_nan():
    curve = Curve()
    for step in range(100_000):
        curve.add(step, {41_234: 99, 77_001: math.nan}.get(step, math.sin(step)))
    points = curve.points()
    assert len(points) < 700 and (41_234, 99) in points and (points[0].step, points[-1].step) == (0, 99_999)
    assert [point.step for point in points if math.isnan(point.value)] == [77_001]


@pytest.mark.parametrize(
    "values", [[0], [1, 1], [1e308, -1e308], [1e308], [5e-324, 0], [math.inf, -math.inf], [1, 1 + 1e-15]]
)
def test_any_values_can_be_drawn(values):
    curve = Curve()
    for step, value in enumerate(values):
        curve.add(step, value)
    assert ElementTree.fromstring(chart.draw({"x": {0: curve}})).tag.endswith("svg")
