"""The pickler for the way out, which finds the variables that a piece of work reads as it pickles it."""

from __future__ import annotations

import linecache
import operator
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nblaunch.errors import ShippingError
from nblaunch.modules import is_library
from nblaunch.shipping import definitions, history, patches, registries, reloads, rules, setup_cells
from nblaunch.shipping.arrays import allocations_among, extent_of, larger_allocation
from nblaunch.shipping.changes import Kind
from nblaunch.shipping.graph import Path, find_paths
from nblaunch.shipping.kinds import is_stateful
from nblaunch.shipping.memory import PRIVATE, Extent, ExtentIndex, Outgoing
from nblaunch.shipping.names import code_names, sql_tables
from nblaunch.shipping.pickler import Pickled, Pickler
from nblaunch.shipping.placeholders import EFFECT, NAMESPACE, Refusal, Step, describe
from nblaunch.shipping.randomness import read_random_state
from nblaunch.shipping.settings import read_logger_setups, read_settings
from nblaunch.shipping.shipment import IN_ANOTHER_FORM, Earlier, Needs, Preamble, ProcessState
from nblaunch.shipping.work import Call, Cell

_RUN_SQL = ("sql", "execute", "query", "sqldf")


class Packer(Pickler):
    def __init__(
        self, work: Call | Cell, namespace: dict[str, Any], needs: Needs, several_ranks: bool, earlier: Earlier
    ) -> None:
        self.memory, self.earlier = Outgoing(), earlier
        tables = (rules.TO_RANKS, rules.TO_SEVERAL_RANKS if several_ranks else {})
        super().__init__(namespace, self._refer, *tables)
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
        self.setup_cells = tuple(setup_cells.recorded.values())
        self.set_up = {name: value for each in self.setup_cells for name, value in each.made.items()}
        self.versions = reloads.loaded_versions()
        self.reloaded = reloads.reloaded_between(earlier.process.versions, self.versions)
        unsent = {name: each for name, each in self.versions.items() if name not in earlier.process.versions}
        self.notes = [
            f"{name} has changed since the notebook imported it. The ranks import it as it is now."
            for name in reloads.edited_files(unsent)
        ]

    def _refer(self, extent: Extent) -> object:
        return self.memory.refer(extent)

    def pack(self) -> Pickled:
        while True:
            self.memory.extents.clear()
            self.variables: dict[str, Any] = {}
            self.names_read: set[str] = set()
            self.identifiers: set[str] = set()
            self.codes: set[CodeType] = set()
            self.classes: set[type] = set()
            self.extras: dict[str, Any] = {}
            self.module_data: set[str] = set()
            self.allocations = list(self.earlier.vacated)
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
        changes = [change for change in self.earlier.changes if change.kind is not Kind.ELEMENTS]
        # The last three are steps because pickling the rest is what finds them.
        return (
            tuple(self._registrations()),
            self.work,
            tuple(variables),
            tuple(changes),
            Step(lambda: (tuple, (tuple(self._extras()),))),
            Step(lambda: (tuple, (tuple(self.allocations),))),
            Step(lambda: (tuple, (tuple(self.definitions.items()),))),
        )

    def _registrations(self) -> Iterator[Step]:
        """These take effect as they are loaded, since the variables may not load without them."""
        for each in self.setup_cells:
            if each not in self.earlier.process.setup_cells:
                yield self._setup_cell(each)
        for label, registration in registries.registrations():
            if self._is_due(label, registration):
                yield self._extra((label, registration, True))
        yield self._extra(None)

    def _setup_cell(self, setup: setup_cells.SetupCell) -> Step:
        def reduce() -> Any:
            self.rebound = frozenset({*setup.made, *setup.read})
            carried = {name: each for code in setup.cell.codes() for name, each in self.globals_to_carry(code).items()}
            self.rebound = frozenset()
            return EFFECT, (setup_cells.run_again, NAMESPACE, setup.cell, setup.read, carried)

        return Step(reduce)

    def _variable(self, name: str) -> Step:
        def reduce() -> Any:
            self.rebound = self.needs.names[name]
            self.variables[name] = self.namespace[name]
            return operator.setitem, (NAMESPACE, name, self.namespace[name])

        return Step(reduce)

    def _extras(self) -> Iterator[Step]:
        """What the code reads without naming it."""
        modules = patches.users_modules(self.modules)
        held = {f"`{patch.target}`": patch for patch in patches.held_by_modules(modules)}
        assigned = {f"`{patch.target}`": patch for patch in self.patches}
        data = {f"`{patch.target}`": patch for patch in patches.other_data_of(modules)}
        self.module_data = data.keys() - held.keys() - assigned.keys()
        loggers = {f"The set-up of logger `{setup.name}`": setup for setup in read_logger_setups()}
        for label, extra in {**data, **held, **assigned, **loggers}.items():
            if self._is_due(label, extra):
                yield self._extra((label, extra, label in assigned or label in loggers))

    def _is_due(self, label: str, extra: Any) -> bool:
        is_patch = isinstance(extra, patches.Patch)
        self.extras[label] = value = extra.value if is_patch else extra
        before = self if is_patch and self.reloaded else self.earlier.process.extras.get(label, self)
        return label not in self.left_behind and before is not value and (is_patch or before != value)

    def _extra(self, extra: tuple[str, object, bool] | None) -> Step:
        def reduce() -> Any:
            self.extra, self.rebound = extra, frozenset()
            return rules.same, (extra and extra[1],)

        return Step(reduce)

    def _is_available(self, name: str) -> bool:
        return name in self.namespace and name not in self.left_behind and not name.startswith("__")

    def _add_names_held_as_data(self) -> bool:
        """For `globals()[config.model]` and `duckdb.sql(query)`: any text that was sent may name a variable."""
        is_needed = self.looks_up_data or not self.identifiers.isdisjoint(_RUN_SQL)
        texts = {value for _, value in self.memo.copy().values() if type(value) is str} if is_needed else set()
        texts = (texts if self.looks_up_data else set()).union(*map(sql_tables, texts))
        names = [text for text in texts if self._is_available(text) and text not in self.variables]
        names = [name for name in names if name not in self.needs.names and not name.startswith("_")]
        self.needs.names.update(dict.fromkeys(sorted(names), frozenset()))
        self.needs.optional.update(names)
        return bool(names)

    def roots(self) -> dict[str, Any]:
        read = {name: value for each in self.setup_cells for name, value in each.read.items()}
        if isinstance(self.work, Call):
            return {**read, **self.work.inputs()}
        return {**read, **{name: self.namespace[name] for name in self.needs.names if self._is_available(name)}}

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
        is_remade = variable in self.set_up and self.set_up[variable] is self.namespace.get(variable)
        if (
            variable
            and variable not in self.left_behind
            and (is_remade or variable in self.needs.optional - self.needs.required)
        ):
            self.left_behind.add(variable)
            return
        raise _shipping_error(culprit, path, variable, error) from (None if isinstance(error, Refusal) else error)

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if issubclass(type(value), ModuleType):
            self.modules.add(value.__name__)
        elif issubclass(type(value), (type, FunctionType)):
            self.modules.add(value.__module__)
            self.classes.update([value] if isinstance(value, type) else [])
            if self.is_bound(value) and value.__module__ == "__main__":
                self.definitions[value.__qualname__] = value  # plain pickle in a rank looks for it there
        else:
            self.classes.add(type(value))
        return super().reducer_override(value)

    def reduce_class(self, cls: type) -> Any:
        reduction = super().reduce_class(cls)
        # The rank has run the cell that defined it, and libraries there have that class on record.
        is_set_up = self.set_up.get(cls.__qualname__) is cls and self.is_bound(cls) and reduction is not NotImplemented
        return definitions.reuse_class(reduction, cls.__qualname__) if is_set_up else reduction

    def can_be_imported(self, function: FunctionType) -> bool:
        is_patch = id(function) in self.patch_ids and hasattr(function, "__wrapped__")
        return not is_patch and super().can_be_imported(function)

    def reduce_code(self, code: CodeType) -> Any:
        self.files.add(code.co_filename)
        return super().reduce_code(code)

    def _note_names(self, code: CodeType) -> None:
        names = code_names(code)
        self.codes.add(code)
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

    def preamble(self) -> tuple[Preamble, ProcessState]:
        """What the ranks are to be told, and what they will have once they have been."""
        cached: Mapping[str, Any] = linecache.cache
        # An entry without a modification time is a cell: there is no file for the rank to read.
        sources = {name: cached[name][2] for name in self.files if cached.get(name, ())[1:2] == (None,)}
        packages = {str(name).partition(".")[0] for name in self.modules}
        imports = [name for name in history.imported_modules(self.history) if name.partition(".")[0] in packages]
        deleted = [name for name in self.needs.deleted if self._is_available(name)]
        before, settings, random_state = self.earlier.process, read_settings(), read_random_state()
        extras = {**before.extras, **self.extras}
        now = ProcessState(extras, settings, random_state.digest(), self.versions, self.setup_cells)
        preamble = Preamble(
            sources,
            imports,
            self.reloaded,
            {key: value for key, value in settings.items() if before.settings.get(key) != value},
            None if before.random_state == now.random_state else random_state,
            self.namespace.get("__file__"),
            deleted,
            delivered=[*self.variables, *self.definitions, *deleted],
            dropped=[*self.earlier.dropped, *(self.left_behind - self.earlier.names - self.set_up.keys())],
            released=self.earlier.released,
        )
        return preamble, now


class KeptPacker(Packer):
    """What the ranks have goes by number, and a view of it stays a view."""

    def persistent_id(self, value: object) -> int | None:
        if id(value) in self.earlier.stood_in_for:  # an optimizer built on it would train nothing
            self.latest = value
            raise Refusal(IN_ANOTHER_FORM)
        return self.earlier.numbers.get(id(value))

    @cached_property
    def _arrays(self) -> ExtentIndex[Any]:
        return allocations_among(self.namespace.values())

    def _refer(self, extent: Extent) -> object:
        if extent.space == PRIVATE:
            return self.memory.refer(extent)
        if holder := self.earlier.holder_of(extent):
            return holder
        # A later cell may read another part of the same memory.
        whole = larger_allocation(extent.owner, self._arrays)
        if whole is not None and not any(extent.lies_within(extent_of(each)) for each in self.allocations[-1:]):
            self.allocations.append(whole)
        return self.memory.refer(extent)


def _imported_objects(statements: list[history.Target | history.Import]) -> Iterator[tuple[int, tuple[str, str]]]:
    """After `from loguru import logger`, the name means the library's own object, in a rank too."""
    for each in statements:
        if isinstance(each, history.Import) and each.name and is_library(each.module):
            value = vars(sys.modules[each.module]).get(each.name)
            if is_stateful(value) and not isinstance(value, (type, FunctionType)):
                yield id(value), (each.module, each.name)


def _shipping_error(culprit: object, path: Path | None, variable: str | None, error: Exception) -> ShippingError:
    if isinstance(error.__cause__ or error, RecursionError):
        return ShippingError(f"`{variable or 'An argument'}` is nested too deeply to be sent to the ranks.")
    name = f"`{path.text}`" if path else f"A part of `{variable}`" if variable else "A part of an argument"
    lines = [f"{name} ({describe(culprit)}) can't be sent to the ranks."]
    if path and path.through:
        lines.append(f"It is reached through {' -> '.join(path.through)}.")
    if isinstance(error, Refusal):
        lines.append(str(error))
    else:
        lines.append(f"{rules.CREATE_IT_THERE} ({type(error).__name__}: {error})")
    return ShippingError("\n".join(lines))
