"""Real JupyterLab in Chromium. Set SCREENSHOTS to a folder to keep pictures of each step."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest

from tests.jupyter import PYTHON, TAG, tagged_processes, wait_until

pytestmark = pytest.mark.browser
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

TRAINING = """
%%distributed 4
for epoch in range(1, 10**6):
    for step in tqdm(range(40), desc=f"epoch {epoch}", leave=False):
        time.sleep(0.02)
        nblaunch.log(loss=2 / (1 + (40 * epoch + step) / 60) + random.Random(step * 9 + rank + 99 * epoch).random() / 8)
        assert not (rank == 2 and os.path.exists("fail")), "a <b>bad</b> batch"
    nblaunch.log(accuracy=1 - 0.5 / epoch - rank / 200)
    print(f"epoch {epoch} \\x1b[32mdone\\x1b[0m")
    print(f"shard {rank}: {1000 * epoch + rank} samples seen")
    if nblaunch.broadcast(os.path.exists("end")):
        break
"""
MANY = """
%%distributed 64
bar = tqdm(total=100)
bar.update(10 if rank == 41 else 70); bar.refresh()
while not os.path.exists("end"): time.sleep(0.5)
"""


class Lab:
    def __init__(self, page, folder, name):
        self.page, self.folder, self._name = page, folder, name
        self.panel = page.locator(".nbl")

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments])

    def run(self, index):
        for name in ("end", "fail"):
            (self.folder / name).unlink(missing_ok=True)
        self.page.evaluate("index => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.command("notebook:run-cell")
        return self.page.locator(".jp-Cell").nth(index).locator(".jp-OutputArea")

    def set_source(self, index, text):
        script = "([index, text]) => window.jupyterapp.shell.currentWidget.content.model.cells.get(index).sharedModel.setSource(text)"
        self.page.evaluate(script, [index, text])

    def picture(self, name, area=None):
        if folder := os.environ.get("SCREENSHOTS"):
            (area or self.page).screenshot(path=f"{folder}/{self._name}-{name}.png")


@pytest.fixture(params=["Light", "Dark"])
def lab(request, tmp_path):
    sources = [
        "%load_ext nblaunch\nimport os, random, time, nblaunch\nfrom tqdm.auto import tqdm\nprint('ready')",
        TRAINING,
        MANY,
    ]
    cells = [
        {
            "cell_type": "code",
            "id": f"c{n}",
            "metadata": {},
            "outputs": [],
            "execution_count": None,
            "source": textwrap.dedent(text).strip(),
        }
        for n, text in enumerate(sources)
    ]
    spec = {"name": "tested", "display_name": "Python", "language": "python"}
    (tmp_path / "run.ipynb").write_text(
        json.dumps({"cells": cells, "metadata": {"kernelspec": spec}, "nbformat": 4, "nbformat_minor": 5})
    )
    settings = {
        "config/labconfig/page_config.json": {"exposeAppInBrowser": "true", "buildCheck": False},
        "data/kernels/tested/kernel.json": {
            **spec,
            "argv": [PYTHON, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        },
        "settings/@jupyterlab/apputils-extension/themes.jupyterlab-settings": {"theme": f"JupyterLab {request.param}"},
        "settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings": {
            "fetchNews": "false",
            "checkForUpdates": False,
        },
        "settings/@jupyterlab/notebook-extension/tracker.jupyterlab-settings": {}
        if "LAB_PYTHON" in os.environ
        else {"windowingMode": "none"},
    }
    for path, content in settings.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(json.dumps(content))
    tag = uuid.uuid4().hex
    folders = {
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_RUNTIME_DIR": "runtime",
    }
    environment = {**os.environ, TAG: tag, **{name: str(tmp_path / folder) for name, folder in folders.items()}}
    lab_python = os.environ.get("LAB_PYTHON", sys.executable)
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",  # Jupyter looks for a free port seconds before it binds it, so two servers would both choose 8888
        "--expose-app-in-browser",
        "--LabApp.extension_manager=readonly",
    ]
    with open(tmp_path / "lab.log", "w") as log:
        server = subprocess.Popen(
            [lab_python, "-m", "jupyterlab", *flags], cwd=tmp_path, env=environment, stdout=log, stderr=log
        )
    try:
        info = json.loads(
            wait_until(
                lambda: "".join(path.read_text() for path in Path(tmp_path, "runtime").glob("jpserver-*.json")), 90
            )
        )
        with playwright.sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1150, "height": 1100})
            page.goto(f"{info['url']}doc/tree/run.ipynb?token={info['token']}")
            page.locator(".jp-Cell .jp-InputPrompt").first.click(timeout=90_000)  # which makes it the current widget
            page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.isReady", timeout=90_000)
            opened = Lab(page, tmp_path, request.param.lower())
            expect(opened.run(0)).to_contain_text("ready")
            yield opened
    finally:
        server.terminate()
        server.wait()
        wait_until(lambda: not tagged_processes(tag))


def test_a_live_run_then_a_failure_an_interrupt_and_a_reload(lab):
    output, lines = lab.run(1), lab.panel.locator(".nbl-chunk div:visible")
    expect(lines.filter(has_text="shard 3: 5003")).to_be_visible()
    expect(lines.filter(has_text="epoch 2 done")).to_have_count(1)
    expect(lab.panel.locator("svg")).to_contain_text("accuracy")
    expect(lab.panel.locator(".nbl-ranks tr").nth(3)).to_contain_text("RAM")
    lab.picture("live", lab.page.locator(".jp-Cell").nth(1))

    # It follows the tail, until the reader scrolls up and selects something.
    scroller, early = lab.panel.locator(".nbl-scroll"), lines.filter(has_text="shard 1: 2001")
    expect(lines.filter(has_text="shard 0: 7000")).to_be_in_viewport()
    scroller.evaluate("box => { box.scrollTop = -box.scrollHeight + box.clientHeight + 70 }")
    early.evaluate("line => getSelection().selectAllChildren(line)")
    position = early.bounding_box()["y"] - scroller.bounding_box()["y"]
    expect(lines.filter(has_text="shard 0: 11000")).to_be_attached()
    assert abs(early.bounding_box()["y"] - scroller.bounding_box()["y"] - position) < 2
    assert "shard 1: 2001" in lab.page.evaluate("getSelection().toString()")

    lab.panel.locator(".nbl-tabs label", has_text="rank 1").click()
    expect(lines.filter(has_text="shard 0")).to_have_count(0)
    expect(lines.filter(has_text="shard 1: 13001")).to_be_attached()
    expect(lines.filter(has_text="shard 0")).to_have_count(0)
    lab.picture("one-rank")

    (lab.folder / "fail").touch()
    expect(output).to_contain_text("rank 2 raised AssertionError: a <b>bad</b> batch")
    expect(lab.panel).to_have_count(0)
    lab.picture("failed", output)

    lab.run(1)
    expect(lines.filter(has_text="shard 0: 1000")).to_be_visible()
    lab.command("notebook:interrupt-kernel")
    expect(output).to_contain_text("KeyboardInterrupt")

    lab.run(1)
    expect(lines.filter(has_text="shard 0: 2000")).to_be_visible()
    (lab.folder / "end").touch()
    expect(output).to_contain_text("done in")
    expect(output.locator("img")).to_be_visible()
    lab.command("docmanager:save")
    saved = lab.folder / "run.ipynb"
    wait_until(lambda: "image/svg+xml" in saved.read_text())
    assert "widget" not in saved.read_text()
    saved.write_text(saved.read_text().replace("print('ready')", "print('untrusted')"))  # breaks its signature
    lab.page.reload()
    expect(lab.page.locator(".jp-Cell").first).to_contain_text("untrusted")
    expect(output).to_contain_text("shard 3: 2003")
    assert output.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
    lab.picture("reloaded")


def test_a_failure_comes_forward_while_the_others_still_save(lab):
    source = "%%distributed 2\nprint('from', rank)\nassert not rank\ntry: time.sleep(999)\nfinally:\n    while not os.path.exists('end'): time.sleep(0.1)"
    lab.set_source(1, source)
    lab.run(1)
    expect(lab.panel.locator(".nbl-notice")).to_contain_text("rank 1 raised AssertionError")
    expect(lab.panel.locator(".nbl-chunk div:visible")).to_have_text(["from 1"])
    lab.picture("failing", lab.panel)
    (lab.folder / "end").touch()
    expect(lab.panel).to_have_count(0)

    lab.run(2)
    expect(lab.panel.locator(".nbl-tile .nbl-bar")).to_have_count(64)
    expect(lab.panel.locator("tr.nbl-row-lagging")).to_contain_text("rank 41")
    assert lab.panel.bounding_box()["height"] < 600
    lab.picture("64-ranks", lab.panel)
    (lab.folder / "end").touch()
    expect(lab.panel).to_have_count(0)


def test_a_background_run_stays_live_and_has_a_stop_button(lab):
    source = "%%distributed --folds 5 --num-workers 2 --background\nfor i in tqdm(range(30 if fold < 3 else 9999)):\n    time.sleep(0.03); nblaunch.log(loss=(fold + 1) / (i + 9))\nprint('fold over')\n{'score': fold / 7}"
    lab.set_source(1, source)
    lab.set_source(2, "print('free')")
    output = lab.run(1)
    other = lab.run(2)
    expect(other).to_have_text("free")
    expect(lab.panel.locator("tr", has_text="fold 2")).to_contain_text("score 0.2857")
    lab.picture("folds", lab.panel)
    lab.panel.get_by_role("button", name="Stop").click()
    expect(output).to_contain_text("interrupted after")
    expect(output).to_contain_text("[folds 0-2] fold over")
    expect(other).to_have_text("free")
