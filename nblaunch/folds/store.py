"""Finished folds on disk. Each is a zip of pickles, so that one value loads without the others."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import IO, Any

import cloudpickle

from nblaunch.shipping.changes import Change
from nblaunch.shipping.reply import Summary
from nblaunch.system import with_enough_stack


class NamePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The notebook's classes and functions go by name, so that results belong to those of the kernel that reads."""

    def reducer_override(self, value: Any) -> Any:
        is_definition = isinstance(value, (type, FunctionType)) and value.__module__ == "__main__"
        if is_definition and vars(sys.modules["__main__"]).get(value.__qualname__) is value:
            return NotImplemented
        return super().reducer_override(value)


@contextlib.contextmanager
def appearing_whole(path: Path, durable: bool) -> Iterator[IO[bytes]]:
    """A file that is there is never replaced."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", suffix=".partial", delete=False) as file:
        try:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if not path.exists():
                os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)


class FoldStore:
    """In the run's folder, only to keep the folds' values out of memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.paths: dict[int, Path] = {}
        self.reused: dict[int, list[Change]] = {}  # what each of the folds that an earlier run saved had changed

    def save(self, fold: int, members: dict[str, Any], changes: list[Change], summary: Summary) -> None:
        with self._writing(fold, self._folder / f"fold{fold}.zip", members, durable=False):
            pass

    @contextlib.contextmanager
    def _writing(self, fold: int, path: Path, members: dict[str, Any], durable: bool) -> Iterator[zipfile.ZipFile]:
        def write(name: str) -> None:
            with archive.open(f"{name}.pickle", "w", force_zip64=True) as member:
                NamePickler(member, 5).dump(members[name])

        path.parent.mkdir(parents=True, exist_ok=True)
        with appearing_whole(path, durable) as file, zipfile.ZipFile(file, "w") as archive:
            for name in members:
                with_enough_stack(functools.partial(write, name))
            yield archive
        self.paths[fold] = path

    def names(self, fold: int) -> list[str]:
        with zipfile.ZipFile(self.paths[fold]) as archive:
            return [name.removesuffix(".pickle") for name in archive.namelist() if name.endswith(".pickle")]

    def load(self, fold: int, name: str) -> Any:
        with zipfile.ZipFile(self.paths[fold]) as archive, archive.open(f"{name}.pickle") as member:
            return pickle.load(member)
