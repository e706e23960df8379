"""A run's folder, which holds each rank's whole log."""

from __future__ import annotations

import contextlib
import io
import os
import secrets
import shutil
import tempfile
import time
from pathlib import Path

from nblaunch.errors import OptionError

_KEPT_RUNS = 100
_KEPT_S = 24 * 3600


def default_root() -> Path:
    root = Path(tempfile.gettempdir(), f"nblaunch-{os.getuid()}")
    with contextlib.suppress(OSError):  # a full disk costs the logs, not the run
        root.mkdir(mode=0o700, exist_ok=True)
    if os.path.lexists(root) and (root.is_symlink() or root.stat().st_uid != os.getuid()):
        raise OptionError(f"{root} belongs to someone else. Choose a folder for the logs with log_dir.")
    return root


def prune(root: Path) -> None:
    """Remove the runs that are neither among the latest nor written to lately."""
    for folder in sorted(root.iterdir())[:-_KEPT_RUNS]:
        with contextlib.suppress(OSError):
            if time.time() - max(path.stat().st_mtime for path in (folder, *folder.iterdir())) < _KEPT_S:
                return
            shutil.rmtree(folder)


class RunFolder:
    """It is made when there is something to put in it."""

    def __init__(self, log_dir: str | None) -> None:
        self._is_ours = log_dir is None
        root = Path(log_dir) if log_dir else default_root()
        if log_dir:
            try:
                root.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise OptionError(f"log_dir {log_dir!r} can't be used: {error.strerror}.") from None
        self.path = root / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        self.failure: OSError | None = None
        self._files: dict[str, io.FileIO] = {}

    def write(self, name: str, text: str) -> None:
        try:
            if name not in self._files:
                self.make()
                self._files[name] = io.FileIO(self._log(name), "a")
            self._files[name].write(text.encode())
        except OSError as error:
            self.failure = error

    def read(self, name: str) -> str:
        log = self._log(name)
        return log.read_bytes().decode(errors="replace") if log.exists() else ""

    def close(self, name: str) -> None:
        if name in self._files:
            self._files.pop(name).close()

    def _log(self, name: str) -> Path:
        return self.path / f"{name}.log"

    def make(self) -> None:
        if not self.path.exists():
            self.path.mkdir(mode=0o700, exist_ok=True)
            if self._is_ours:
                prune(self.path.parent)
