"""What is asked to be sent, what was sent before, and what is sent now."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

from nblaunch.events import Parcel
from nblaunch.shipping import reloads, rules
from nblaunch.shipping.changes import Change
from nblaunch.shipping.memory import Extent
from nblaunch.shipping.randomness import RandomState
from nblaunch.shipping.setup_cells import SetupCell
from nblaunch.shipping.work import Work

IN_ANOTHER_FORM = (
    "The kept ranks hold those weights in another form, sharded or on a TPU. "
    "Do this in a %%distributed cell, or run `%distributed stop` first."
)


@dataclass
class Needs:
    """The variables that a cell reads itself. A function's are found as it is pickled."""

    # In order of first use, each with the names that the cell has surely rebound by then.
    names: dict[str, frozenset[str]] = field(default_factory=dict)
    required: set[str] = field(default_factory=set)
    # Probably not read at all, so left behind if they can't travel.
    optional: set[str] = field(default_factory=set)
    # Only deleted, so their values needn't travel.
    deleted: set[str] = field(default_factory=set)


class Preamble(NamedTuple):
    """The part of a shipment that holds no object of the user's, and is loaded first."""

    sources: dict[str, list[str]]
    imports: list[str]
    reloaded: dict[str, bool]
    settings: dict[int, Any]
    random_state: RandomState | None
    script: str | None
    deleted: list[str]
    delivered: list[str]
    dropped: list[str]
    released: set[int]


@dataclass(frozen=True)
class ProcessState:
    """What ranks have of the notebook besides its variables."""

    extras: dict[str, Any] = field(default_factory=dict)  # patches, handlers and the like, by label
    settings: dict[int, Any] = field(default_factory=dict)
    random_state: bytes = b""  # a digest
    versions: dict[str, reloads.Version] = field(default_factory=dict)
    setup_cells: tuple[SetupCell, ...] = ()


@dataclass(frozen=True)
class Earlier:
    """What kept ranks already have, and what the notebook has done to it since."""

    first_number: int = 0
    numbers: dict[int, int] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    process: ProcessState = field(default_factory=ProcessState)
    holder_of: Callable[[Extent], tuple[Any, int] | None] = lambda _: None
    changes: list[Change] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    released: set[int] = field(default_factory=set)  # the numbers of objects that the notebook no longer has
    vacated: list[Any] = field(default_factory=list)  # see Snapshot.vacated
    stood_in_for: set[int] = field(default_factory=set)  # by id, tensors that the ranks hold in another form


@dataclass
class Shipment:
    parcel: Parcel
    namespace: dict[str, Any]
    work: Work
    largest: str = ""
    notes: list[str] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    names_read: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    process: ProcessState = field(default_factory=ProcessState)
    module_data: set[str] = field(default_factory=set)  # the labels of extras that are constants of own modules
    first_number: int = 0
    memo: dict[int, tuple[int, Any]] = field(default_factory=dict)
    codes: set[CodeType] = field(default_factory=set)  # of the notebook's, which the ranks may run
    classes: set[type] = field(default_factory=set)

    @property
    def needs_one_process(self) -> bool:
        return any(rules.kind(base) in rules.TO_SEVERAL_RANKS for cls in self.classes for base in cls.__mro__)

    @cached_property
    def objects(self) -> dict[int, Any]:
        """Everything that was sent, by the number that the ranks know it by."""
        return {self.first_number + index: value for index, value in self.memo.values()}
