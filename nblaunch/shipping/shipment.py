"""What is asked to be sent, what was sent before, and what is sent now."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from nblaunch.events import Parcel
from nblaunch.shipping import reloads
from nblaunch.shipping.changes import Change
from nblaunch.shipping.randomness import RandomState
from nblaunch.shipping.work import Work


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


class Ambience(NamedTuple):
    """The part of a shipment that holds no object of the user's."""

    sources: dict[str, list[str]]
    imports: list[str]
    reloaded: dict[str, bool]
    settings: dict[int, Any]
    random_state: RandomState | None
    script: str | None
    deleted: list[str]
    delivered: list[str]
    dropped: list[str]


@dataclass
class Earlier:
    """What kept ranks already have, and what the notebook has changed of it."""

    first_number: int = 0
    numbers: dict[int, int] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    extras: dict[str, Any] = field(default_factory=dict)
    settings: dict[int, Any] = field(default_factory=dict)
    random_state: bytes = b""
    versions: dict[str, reloads.Version] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)


@dataclass
class Shipment:
    parcel: Parcel
    namespace: dict[str, Any]
    work: Work
    roots: dict[str, Any]
    largest: str
    notes: list[str]
    variables: dict[str, Any]
    names_read: set[str]
    extras: dict[str, Any]
    modules: set[str]
    _first_number: int
    _memo: dict[int, tuple[int, Any]]

    @cached_property
    def objects(self) -> dict[int, Any]:
        """Everything that was sent, by the number that the ranks know it by."""
        return {self._first_number + index: value for index, value in self._memo.values()}
