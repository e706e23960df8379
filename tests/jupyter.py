"""A real kernel, driven as a notebook's front end drives it."""

import ast
import contextlib
import json
import os
import queue
import re
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

PYTHON = os.environ.get("KERNEL_PYTHON", sys.executable)
TAG = "NBLAUNCH_TEST_TAG"


def plain(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def tagged_processes(tag):
    """Found by an inherited variable, so that orphans count too."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(TAG) == tag:
                found.append(process)
    return found


class Execution:
    """One cell's messages, and the outputs that a front end would keep of them."""

    def __init__(self, client, code, answers):
        self._client, self._answers = client, answers
        self.started = time.perf_counter()
        self._id = client.execute(code, allow_stdin=answers is not None, stop_on_error=False)
        self.messages, self.prompts, self._outputs = [], [], []
        self.error = self.seconds = None
        self._has_reply = False

    def until(self, condition, seconds=120):
        """Take messages until the condition holds. The cell may still be running then."""
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.seconds is None, f"the cell ended first:\n{self.text}\n{self.error}"
            assert time.monotonic() < deadline, f"the cell still runs:\n{self.text}"
            if self._answers is not None and self._client.stdin_channel.msg_ready():
                self.prompts.append(self._client.get_stdin_msg()["content"]["prompt"])
                if self._answers:
                    self._client.input(self._answers.pop(0))
            with contextlib.suppress(queue.Empty):
                self._take(self._client.get_iopub_msg(timeout=0.01))
        return self

    def finish(self, seconds=120):
        self.until(lambda: self.seconds is not None, seconds)
        # ipykernel 7.3 can overlook a request that arrives while it is still sending this reply.
        while not self._has_reply:
            self._has_reply = self._client.get_shell_msg(timeout=seconds)["parent_header"].get("msg_id") == self._id
        return self

    def _take(self, message):
        if message["parent_header"].get("msg_id") != self._id:
            return
        kind, content = message["msg_type"], message["content"]
        place = content.get("transient", {}).get("display_id")
        if kind == "status":
            self.seconds = time.perf_counter() - self.started if content["execution_state"] == "idle" else None
        elif kind != "execute_input":
            self.messages.append((kind, content))
        if kind == "stream":
            self._outputs.append((None, {"text/plain": content["text"]}))
        elif kind in ("display_data", "execute_result"):
            self._outputs.append((place, content["data"]))
        elif kind == "update_display_data":
            self._outputs = [(each, content["data"] if each == place else data) for each, data in self._outputs]
        elif kind == "error":
            self.error_name, self.error = content["ename"], plain("\n".join(content["traceback"]))

    @property
    def outputs(self):
        return [data for _, data in self._outputs]

    @property
    def text(self):
        return plain("\n".join(data.get("text/plain", "") for data in self.outputs))

    @property
    def widgets(self):
        return json.dumps([content for kind, content in self.messages if kind.startswith("comm")], ensure_ascii=False)


class Notebook:
    def __init__(self, folder, prefix=(), python=PYTHON, **variables):
        self.folder, self._tag = Path(folder), uuid.uuid4().hex
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        environment |= {TAG: self._tag, "IPYTHONDIR": f"{folder}/.ipython", "TPU_SKIP_MDS_QUERY": "1"}
        if sys.executable != PYTHON:  # torch_xla looks for libpython there
            environment["LD_LIBRARY_PATH"] = str(Path(PYTHON).parents[1] / "lib")
        self._manager = KernelManager(transport="ipc", ip=f"/tmp/nblaunch-test-{self._tag[:12]}")
        argv = [*prefix, python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self._manager._kernel_spec = KernelSpec(argv=argv, language="python")
        self._manager.start_kernel(cwd=str(folder), env=environment | variables)
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(120)
        self.process = psutil.Process(self._manager.provisioner.pid)

    def start(self, code, answers=None):
        return Execution(self._client, textwrap.dedent(code).strip("\n"), answers)

    def run(self, code, answers=None):
        cell = self.start(code, answers).finish()
        assert cell.error is None, f"{cell.text}\n{cell.error}"
        return cell

    def fail(self, code, answers=None):
        cell = self.start(code, answers).finish()
        assert cell.error is not None, f"the cell should have failed:\n{cell.text}"
        return cell

    def get(self, expression):
        """The value of an expression whose repr is a literal."""
        cell = self.run(f"display({{'text/x-value': repr(({expression}))}}, raw=True)")
        return ast.literal_eval(next(data["text/x-value"] for data in cell.outputs if "text/x-value" in data))

    def exists(self, *names):
        return all((self.folder / name).exists() for name in names)

    def interrupt(self):
        self._manager.interrupt_kernel()

    def helpers(self):
        return [process for process in tagged_processes(self._tag) if process != self.process]

    def close(self):
        """Kill the kernel, and check that nothing of it stays."""
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
        try:
            wait_until(lambda: not tagged_processes(self._tag))
        finally:
            for process in tagged_processes(self._tag):
                process.kill()
