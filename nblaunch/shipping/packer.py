"""The pickler for the way out, which finds the variables that a piece of work reads as it pickles it."""

from __future__ import annotations

import linecache
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nblaunch.errors import ShippingError
from nblaunch.modules import is_library
from nblaunch.shipping import history, patches, reloads, rules
from nblaunch.shipping.changes import write_memory
from nblaunch.shipping.graph import Path, find_paths
from nblaunch.shipping.kinds import is_stateful
from nblaunch.shipping.memory import Outgoing
from nblaunch.shipping.names import code_names
from nblaunch.shipping.pickler import Pickled, Pickler
from nblaunch.shipping.placeholders import NAMESPACE, Refusal, describe
from nblaunch.shipping.randomness import read_random_state
from nblaunch.shipping.settings import LoggerSetup, read_logger_setups, read_settings
from nblaunch.shipping.shipment import Ambience, Earlier, Needs
from nblaunch.shipping.work import Call, Work


class _Step(NamedTuple):
    """Pickled as whatever `reduce` gives when its turn comes."""

    reduce: Callable[[], Any]

    def __reduce__(self) -> Any:
        return self.reduce()


class Packer(Pickler):
    def __init__(
        self, work: Work, namespace: dict[str, Any], needs: Needs, several_ranks: bool, earlier: Earlier
    ) -> None:
        self.memory, self.earlier = Outgoing(), earlier
        tables = (rules.TO_RANKS, rules.TO_SEVERAL_RANKS if several_ranks else {})
        super().__init__(namespace, self.memory.refer, *tables)
        self.work, self.needs = work, needs
        self.history = history.statements()
        self.by_name.update(_imported_objects(self.history))
        targets = [each for each in self.history if isinstance(each, history.Target)]
        self.patches = [
            *patches.assigned_by_notebook(targets, namespace, self.by_name),
            *patches.placed_by_helpers(namespace),
        ]
        self.patch_ids = {id(patch.value) for patch in self.patches}
        self.left_behind = set(earlier.names)
        self.versions = reloads.loaded_versions()
        self.reloaded = reloads.reloaded_between(earlier.versions, self.versions)
        unsent = {name: each for name, each in self.versions.items() if name not in earlier.versions}
        self.notes = [
            f"{name} has changed since the notebook imported it. The ranks import it as it is now."
            for name in reloads.edited_files(unsent)
        ]

    def pack(self) -> Pickled:
        while True:
            self.memory.extents.clear()
            self.variables: dict[str, Any] = {}
            self.names_read: set[str] = set()
            self.identifiers: set[str] = set()
            self.extras: dict[str, Any] = {}
            self.files: set[str] = set()
            self.modules = set(self.reloaded)
            self.definitions: dict[str, Any] = {}
            self.rebound: frozenset[str] = frozenset()
            self.extra: tuple[str, object, bool] | None = None
            self.looks_up_data = False
            try:
                pickled = self.pickled(self._contents())
            except Exception as error:
                self._leave_behind_or_raise(error)
            else:
                if not self._add_names_held_as_data():
                    return pickled

    def _contents(self) -> tuple[Any, ...]:
        if not isinstance(self.work, Call):
            for code in self.work.codes():
                self._note_names(code)
        names = sorted(self.needs.names, key=lambda name: len(self.needs.names[name]))
        variables = [self._variable(name) for name in names if self._is_available(name)]
        changes = [change for change in self.earlier.changes if change.action is not write_memory]
        extras = _Step(lambda: (tuple, (tuple(self._extras()),)))
        # The definitions come last because pickling the rest is what finds them.
        return (
            self.work,
            tuple(variables),
            tuple(changes),
            extras,
            _Step(lambda: (tuple, (tuple(self.definitions.items()),))),
        )

    def _variable(self, name: str) -> _Step:
        def reduce() -> Any:
            self.rebound = self.needs.names[name]
            self.variables[name] = self.namespace[name]
            return operator.setitem, (NAMESPACE, name, self.namespace[name])

        return _Step(reduce)

    def _extras(self) -> Iterator[_Step]:
        """What the code reads without naming it."""
        implied = patches.held_by_modules(patches.users_modules(self.modules))
        extras: list[tuple[str, patches.Patch | LoggerSetup, bool]] = [
            *((f"`{patch.target}`", patch, False) for patch in implied),
            *((f"`{patch.target}`", patch, True) for patch in self.patches),
            *((f"The set-up of logger `{setup.name}`", setup, True) for setup in read_logger_setups()),
        ]
        for extra in extras:
            label = extra[0]
            self.extras[label] = extra[1].value if isinstance(extra[1], patches.Patch) else extra[1]
            is_undone = self.reloaded and isinstance(extra[1], patches.Patch)
            before = self if is_undone else self.earlier.extras.get(label, self)
            is_sent = before is self.extras[label] or (isinstance(before, LoggerSetup) and before == extra[1])
            if label not in self.left_behind and not is_sent:
                yield self._extra(extra)

    def _extra(self, extra: tuple[str, object, bool]) -> _Step:
        def reduce() -> Any:
            self.extra, self.rebound = extra, frozenset()
            return rules.same, (extra[1],)

        return _Step(reduce)

    def _is_available(self, name: str) -> bool:
        return name in self.namespace and name not in self.left_behind and not name.startswith("__")

    def _add_names_held_as_data(self) -> bool:
        """For `globals()[config.model]`: any text that was sent may name a variable."""
        texts = {value for _, value in self.memo.copy().values() if type(value) is str} if self.looks_up_data else ()
        names = [text for text in texts if self._is_available(text) and text not in self.variables]
        names = [name for name in names if name not in self.needs.names and not name.startswith("_")]
        self.needs.names.update(dict.fromkeys(sorted(names), frozenset()))
        self.needs.optional.update(names)
        return bool(names)

    def roots(self) -> dict[str, Any]:
        if isinstance(self.work, Call):
            return {**self.work.arguments(), getattr(self.work.function, "__name__", "function"): self.work.function}
        return {name: self.namespace[name] for name in self.needs.names if self._is_available(name)}

    def _leave_behind_or_raise(self, error: Exception) -> None:
        culprit = self.latest
        if self.extra:
            label, _, worth_a_note = self.extra
            self.left_behind.add(label)
            if worth_a_note:
                self.notes.append(f"{label} holds {describe(culprit)} and can't be sent; the ranks go without it.")
            return
        path = find_paths([culprit], self.roots(), self.namespace).get(id(culprit))
        variable = path.variable if path else next(reversed(self.variables), None)
        if variable in self.needs.optional - self.needs.required - self.left_behind:
            self.left_behind.add(variable)
            return
        raise _shipping_error(culprit, path, variable, error) from (None if isinstance(error, Refusal) else error)

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, (type, FunctionType)):
            self.modules.add(value.__module__)
            if self.is_bound(value) and value.__module__ == "__main__":
                self.definitions[value.__qualname__] = value  # plain pickle in a rank looks for it there
        return super().reducer_override(value)

    def can_be_imported(self, function: FunctionType) -> bool:
        is_patch = id(function) in self.patch_ids and hasattr(function, "__wrapped__")
        return not is_patch and super().can_be_imported(function)

    def reduce_code(self, code: CodeType) -> Any:
        self.files.add(code.co_filename)
        return super().reduce_code(code)

    def _note_names(self, code: CodeType) -> None:
        names = code_names(code)
        self.modules |= names.imports
        self.names_read.update(names.reads)
        self.identifiers |= names.identifiers
        self.looks_up_data |= names.looks_up_data

    def globals_to_carry(self, code: CodeType) -> dict[str, Any]:
        self._note_names(code)
        names = code_names(code)
        self.needs.optional.update(set(names.mentions) - set(names.reads))
        wanted = (name for name in (*names.reads, *names.mentions) if name not in self.rebound)
        carried = {name: self.namespace[name] for name in wanted if self._is_available(name)}
        self.variables.update(carried)
        return carried

    def ambience(self) -> Ambience:
        cached: Mapping[str, Any] = linecache.cache
        # An entry without a modification time is a cell: there is no file for the rank to read.
        sources = {name: cached[name][2] for name in self.files if cached.get(name, ())[1:2] == (None,)}
        packages = {str(name).partition(".")[0] for name in self.modules}
        imports = [name for name in history.imported_modules(self.history) if name.partition(".")[0] in packages]
        deleted = [name for name in self.needs.deleted if self._is_available(name)]
        settings = {key: value for key, value in read_settings().items() if self.earlier.settings.get(key) != value}
        self.earlier.settings.update(settings)
        random_state, before = read_random_state(), self.earlier.random_state
        self.earlier.random_state, self.earlier.versions = random_state.digest(), self.versions
        return Ambience(
            sources,
            imports,
            self.reloaded,
            settings,
            None if before == self.earlier.random_state else random_state,
            self.namespace.get("__file__"),
            deleted,
            delivered=[*self.variables, *self.definitions, *deleted],
            dropped=self.earlier.dropped,
        )


class FollowUpPacker(Packer):
    def persistent_id(self, value: object) -> int | None:
        return self.earlier.numbers.get(id(value))


def _imported_objects(statements: list[history.Target | history.Import]) -> Iterator[tuple[int, tuple[str, str]]]:
    """After `from loguru import logger`, the name means the library's own object, in a rank too."""
    for each in statements:
        if isinstance(each, history.Import) and each.name and is_library(each.module):
            value = vars(sys.modules[each.module]).get(each.name)
            if is_stateful(value) and not isinstance(value, (type, FunctionType)):
                yield id(value), (each.module, each.name)


def _shipping_error(culprit: object, path: Path | None, variable: str | None, error: Exception) -> ShippingError:
    if isinstance(error.__cause__, RecursionError):
        return ShippingError(f"`{variable or 'An argument'}` is nested too deeply to be sent to the ranks.")
    name = f"`{path.text}`" if path else f"A part of `{variable}`" if variable else "A part of an argument"
    lines = [f"{name} ({describe(culprit)}) can't be sent to the ranks."]
    if path and path.through:
        lines.append(f"It is reached through {' -> '.join(path.through)}.")
    if isinstance(error, Refusal):
        lines.append(str(error))
    else:
        lines.append(f"Create it inside the launched code. ({type(error).__name__}: {error})")
    return ShippingError("\n".join(lines))
