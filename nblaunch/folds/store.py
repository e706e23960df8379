"""Finished folds on disk. With `resume` this is the user's to keep: docs/folds.md has the format."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import json
import os
import pickle
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import IO, Any

import cloudpickle

from nblaunch.errors import OptionError

FORMAT = 1


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The notebook's classes and functions go by name, so that results belong to those of the kernel that reads."""

    def reducer_override(self, value: Any) -> Any:
        is_definition = isinstance(value, (type, FunctionType)) and value.__module__ == "__main__"
        if is_definition and vars(sys.modules["__main__"]).get(value.__qualname__) is value:
            return NotImplemented
        return super().reducer_override(value)


@contextlib.contextmanager
def _appearing_whole(path: Path, durable: bool) -> Iterator[IO[bytes]]:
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
    """Each fold is a zip of pickles, so that one value loads without the others."""

    def __init__(self, folder: Path, names: list[str], durable: bool) -> None:
        self._folder, self._names, self._durable = folder, names, durable

    def path(self, fold: int) -> Path:
        return self._folder / f"{self._names[fold]}.zip"

    def has(self, fold: int) -> bool:
        if self.path(fold).exists() and not zipfile.is_zipfile(self.path(fold)):  # cut short by a copy, say
            self.path(fold).rename(self.path(fold).with_suffix(f".damaged-{os.urandom(4).hex()}"))
        return self.path(fold).exists()

    def saved_at(self, fold: int) -> datetime.datetime:
        with zipfile.ZipFile(self.path(fold)) as archive:
            return datetime.datetime.fromisoformat(json.loads(archive.read("fold.json"))["saved_at"]).astimezone()

    def save(self, fold: int, members: dict[str, Any]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with _appearing_whole(self.path(fold), self._durable) as file, zipfile.ZipFile(file, "w") as archive:
            now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
            archive.writestr("fold.json", json.dumps({"format": FORMAT, "fold": fold, "saved_at": now}))
            for name, value in members.items():
                with archive.open(f"{name}.pickle", "w", force_zip64=True) as member:
                    _Pickler(member, 5).dump(value)

    def names(self, fold: int) -> list[str]:
        with zipfile.ZipFile(self.path(fold)) as archive:
            return [name.removesuffix(".pickle") for name in archive.namelist() if name.endswith(".pickle")]

    def load(self, fold: int, name: str) -> Any:
        with zipfile.ZipFile(self.path(fold)) as archive, archive.open(f"{name}.pickle") as member:
            return pickle.load(member)


def open_resumable(root: Path, inputs: dict[str, str], items: list[str]) -> tuple[FoldStore, list[str]]:
    """The store for exactly these inputs, and if it is new, which of them differ from the nearest that is there."""
    folder = root / hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]
    try:
        others = {path.parent: _read_inputs(path) for path in root.glob("*/inputs.json")}
        folder.mkdir(parents=True, exist_ok=True)
        with _appearing_whole(folder / "inputs.json", durable=True) as file:
            file.write(json.dumps({"format": FORMAT, "inputs": inputs}, indent=1).encode())
    except OSError as error:
        raise OptionError(f"resume={str(root)!r} can't be used: {error.strerror}.") from None
    differences = [
        [name for name in {**inputs, **other} if inputs.get(name) != other.get(name)]
        for path, other in others.items()
        if any(path.glob("*.zip"))
    ]
    seen: Counter[str] = Counter()
    names = []
    for item in items:  # equal items are still separate folds
        seen[item] += 1
        names.append(f"{item[:16]}-{seen[item]}")
    return FoldStore(folder, names, durable=True), min(differences, key=len, default=[])


def _read_inputs(path: Path) -> dict[str, str]:
    try:
        content = json.loads(path.read_bytes())
        version, inputs = int(content["format"]), dict(content["inputs"])
    except (ValueError, KeyError, TypeError):
        return {}
    if version > FORMAT:
        raise OptionError(f"{path.parent} is in format {version}, which needs a newer nblaunch.")
    return inputs
