"""A `resume` folder: which saved folds still hold, and how one is saved. docs/folds.md has the format."""

from __future__ import annotations

import datetime
import hashlib
import json
import os
import pickle
import zipfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import IO, Any

from nblaunch import phrases
from nblaunch.errors import OptionError
from nblaunch.folds import format1
from nblaunch.folds.inputs import Address, Inputs
from nblaunch.folds.store import FoldStore, NamePickler, appearing_whole
from nblaunch.shipping.changes import Change, Kind, Mark
from nblaunch.shipping.history import digest_of_code_file
from nblaunch.shipping.kinds import DEFINITIONS, is_stateful
from nblaunch.shipping.placeholders import describe
from nblaunch.shipping.reply import Summary

FORMAT = 2
_CHANGES = "changes"
_NOTEBOOK = ("the notebook", 0)
_ITEM = "the item"


class ResumeStore(FoldStore):
    def __init__(self, root: Path, inputs: Inputs) -> None:
        super().__init__(root / _short_digest(inputs.digests))
        self._inputs, self.notes = inputs, list[str]()
        self._addresses = {id(each): address for address, each in reversed(inputs.objects.items())}
        self._stems, seen = list[str](), Counter[str]()
        for item in inputs.items:  # equal items are still separate folds
            seen[item] += 1
            self._stems.append(f"{item[:16]}-{seen[item]}")
        self._changed: set[str] = set()
        self._reused_by_time: defaultdict[str, list[int]] = defaultdict(list)
        self._digests_of_files: dict[str, str] = {}
        try:
            others = {path.parent: _read_inputs(path) for path in root.glob("*/inputs.json")}
            self._folder.mkdir(parents=True, exist_ok=True)
            with appearing_whole(self._folder / "inputs.json", durable=True) as file:
                file.write(json.dumps({"format": FORMAT, "inputs": inputs.digests}, indent=1, sort_keys=True).encode())
            differences = {
                folder: self._differences(*each) for folder, each in others.items() if any(folder.glob("*.zip"))
            }
            self._find_saved(
                [self._folder, *(each for each, names in differences.items() if not names and each != self._folder)]
            )
        except OSError as error:
            raise OptionError(f"resume={str(root)!r} can't be used: {error.strerror}.") from None
        if changed := sorted(self._changed) or min(differences.values(), key=len, default=[]):
            self.notes.append(
                f"Other folds in {root} are kept but not reused. Changed since: {', '.join(changed[:8])}."
            )
        if listed := [f"{phrases.ranks(folds, 'fold')} of {when}" for when, folds in self._reused_by_time.items()]:
            listed[5:-1] = ["..."] if len(listed) > 7 else listed[5:-1]
            self.notes.append(f"Reused from {root}: {', '.join(listed)}.")

    def _differences(self, version: int, saved: dict[str, str]) -> list[str]:
        now = self._inputs.digests
        unknown = self._inputs.unknown_to_format_1 - saved.keys() if version == 1 else ()
        return [name for name in {**now, **saved} if now.get(name) != saved.get(name) and name not in unknown]

    def _find_saved(self, folders: list[Path]) -> None:
        by_stem = defaultdict(list)
        for path in (path for folder in folders for path in sorted(folder.glob("*.zip"))):
            by_stem["-".join(path.stem.split("-")[:2])].append(path)
        for fold, stem in enumerate(self._stems):
            changed: set[str] = set()
            if not any(self._reuse(fold, path, changed) for path in by_stem[stem]):
                self._changed |= changed

    def _reuse(self, fold: int, path: Path, changed: set[str]) -> bool:
        """Or add to `changed` what the fold read that is different now."""
        try:
            with zipfile.ZipFile(path) as archive:
                header = json.loads(archive.read("fold.json"))
                if differing := self._changed_since(header):
                    changed |= differing
                    return False
                if member := archive.testzip():
                    raise zipfile.BadZipFile(f"{member} fails its checksum")
            saved_at = datetime.datetime.fromisoformat(header["saved_at"]).astimezone()
        except PermissionError:
            raise
        except Exception as error:  # cut short by a copy, say
            aside = path.rename(path.with_suffix(f".damaged-{os.urandom(4).hex()}"))
            self.notes.append(f"Fold {fold} runs again, because its file is damaged ({error}). That is now {aside}.")
            return False
        self.paths[fold] = path
        try:
            self.reused[fold] = self._load_changes(fold, header["format"])
        except Exception as error:
            raise OptionError(f"Fold {fold} can't be loaded from {path} ({type(error).__name__}: {error}).") from None
        if omitted := header.get("omitted"):
            self.notes.append(f"Fold {fold} also changed {', '.join(omitted)}, and reusing it doesn't repeat that.")
        self._reused_by_time[f"{saved_at:%Y-%m-%d %H:%M}"].append(fold)
        return True

    def _changed_since(self, header: dict[str, Any]) -> set[str]:
        files, variables = header.get("files", {}), header.get("environment", {})
        self._digests_of_files.update(
            {path: digest_of_code_file(path) for path in files.keys() - self._digests_of_files}
        )
        return {
            *(path for path, digest in files.items() if self._digests_of_files[path] != digest),
            *(f"${name}" for name, digest in variables.items() if self._digest_of_variable(name) != digest),
        }

    def _digest_of_variable(self, name: str) -> str:
        return hashlib.sha256(ascii(self._inputs.environment.get(name)).encode()).hexdigest()

    def save(self, fold: int, members: dict[str, Any], changes: list[Change], summary: Summary) -> None:
        variables = {name: self._digest_of_variable(name) for name in summary.variables_read}
        read = {"files": summary.files, "environment": variables}
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        path = self._folder / f"{self._stems[fold]}-{_short_digest(read)}.zip"
        if path.exists():  # another kernel's, or one whose code was edited as it ran
            path = path.with_stem(f"{path.stem}-{os.urandom(4).hex()}")
        with self._writing(fold, path, members, durable=True) as archive:
            omitted = []
            if changes:
                with archive.open(f"{_CHANGES}.pickle", "w", force_zip64=True) as member:
                    omitted = self._dump_changes(fold, changes, member)
            header = {"format": FORMAT, "fold": fold, "saved_at": now, **read, "omitted": omitted}
            archive.writestr("fold.json", json.dumps(header))

    def _dump_changes(self, fold: int, changes: list[Change], file: IO[bytes]) -> list[str]:
        """Returns what it changed that another kernel couldn't find again, such as a member of a set."""

        def address_of(value: object) -> Address | str | None:
            if type(value) is Mark:
                return value.value
            if value is self._inputs.namespace:
                return _NOTEBOOK
            address = own.get(id(value)) or self._addresses.get(id(value))
            return address if address and not address[0].startswith("item ") and is_stateful(value) else None

        own = {id(each): (_ITEM, at) for (label, at), each in self._inputs.objects.items() if label == f"item {fold}"}
        kept, omitted = [], set()
        for change in changes:
            if address_of(change.target) or issubclass(type(change.target), DEFINITIONS):
                kept.append((change.kind.value, *change[1:]))
            elif id(change.target) not in self._inputs.gradients:
                omitted.add(describe(change.target))
        pickler = type("Pickler", (NamePickler,), {"persistent_id": staticmethod(address_of)})(file, 5)
        pickler.dump(kept)
        return sorted(omitted)

    def _load_changes(self, fold: int, version: int) -> list[Change]:
        def find(address: Address | str) -> Any:
            if isinstance(address, str):
                return Mark(address)
            label, at = address
            return (
                inputs.namespace
                if address == _NOTEBOOK
                else inputs.objects[f"item {fold}" if label == _ITEM else label, at]
            )

        inputs, names = self._inputs, self.names(fold)
        if version == 1:
            copies = {name.partition("/")[2]: self.load(fold, name) for name in names if name.startswith("changed/")}
            return format1.changes_from_copies(copies, inputs)
        if _CHANGES not in names:
            return []
        with zipfile.ZipFile(self.paths[fold]) as archive, archive.open(f"{_CHANGES}.pickle") as member:
            unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(find)})(member)
            return [Change(Kind(kind), *rest) for kind, *rest in unpickler.load()]


def _short_digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _read_inputs(path: Path) -> tuple[int, dict[str, str]]:
    try:
        content = json.loads(path.read_bytes())
        version, inputs = int(content["format"]), dict(content["inputs"])
    except (ValueError, KeyError, TypeError):
        return FORMAT, {}
    if version > FORMAT:
        raise OptionError(f"{path.parent} is in format {version}, which needs a newer nblaunch.")
    return version, inputs
