"""What the workers were sent, against which their changes and the notebook's own are told apart."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any

from nblaunch.events import Parcel
from nblaunch.shipping.changes import Change, Kind
from nblaunch.shipping.diff.snapshot import Snapshot
from nblaunch.shipping.parcel import Reader
from nblaunch.shipping.reply import Answer, open_reply
from nblaunch.shipping.shipment import Shipment
from nblaunch.shipping.work import Call


class Baseline:
    """What the workers were sent. Here the notebook waits for them, and so still holds just that."""

    def __init__(self, shipment: Shipment) -> None:
        self.namespace, self._shipment = shipment.namespace, shipment

    @property
    def objects(self) -> dict[int, Any]:
        return self._shipment.objects

    def variables(self) -> dict[str, Any]:
        """Every value that was sent under a name."""
        shipment = self._shipment
        extras = {label.strip("`"): each for label, each in shipment.process.extras.items() if label[0] == "`"}
        return {**(shipment.work.inputs() if isinstance(shipment.work, Call) else {}), **extras, **shipment.variables}

    def as_sent(self, array: Any) -> Any:
        """The array on the memory that it had then."""
        return array

    def original(self, target: Any, worker: int | None) -> Any:
        """An array or frame with the contents that this worker, or with None the notebook, started from."""
        return target

    def before_both(self, target: Any) -> Any:
        """The same for one that the notebook has changed too, or None."""
        return None

    def own_changes(self, theirs: list[Change]) -> list[Change]:
        """What the notebook has done meanwhile, at least to the targets of `theirs`."""
        return []

    def open(self, parcel: Parcel, lead: Answer | None = None, *, mapped: bool = False) -> Answer:
        return open_reply(parcel, self.namespace, self.objects, self.as_sent, lead.bound if lead else {}, mapped=mapped)

    def open_all(self, replies: dict[int, Parcel], *, mapped: bool = False) -> dict[int, Answer]:
        """It empties `replies` as it goes, so that each one's memory is freed before the next is loaded."""
        answers: dict[int, Answer] = {}
        for rank in sorted(replies):
            answers[rank] = self.open(replies.pop(rank), next(iter(answers.values()), None), mapped=mapped)
        return answers

    def close(self) -> None:
        pass


class BackgroundBaseline(Baseline):
    """The notebook goes on while the workers run."""

    def __init__(self, shipment: Shipment) -> None:
        super().__init__(shipment)
        self._snapshot, self._before = Snapshot(self.namespace), dict(self.namespace)
        self._snapshot.watch(shipment.objects)
        self._parcel = shipment.parcel._replace(file=open(os.dup(shipment.parcel.file.fileno()), "r+b", 0))  # noqa: SIM115

    def as_sent(self, array: Any) -> Any:
        return self._snapshot.as_sent(array)

    def original(self, target: Any, worker: int | None) -> Any:
        return self.before_both(target) if id(target) in self._written else self.as_sent(target)

    def before_both(self, target: Any) -> Any:
        return self._pristine.get(self._snapshot.numbers.get(id(target), -1))

    def own_changes(self, theirs: list[Change]) -> list[Change]:
        return [
            *self._changes,
            Change(Kind.ENTRIES, self.namespace, self._snapshot.rebound(self._before, self.namespace)),
        ]

    @cached_property
    def _changes(self) -> list[Change]:
        return self._snapshot.changes()

    @cached_property
    def _written(self) -> set[int]:
        return {id(change.target) for change in self._changes if change.kind in (Kind.ELEMENTS, Kind.FRAME)}

    @cached_property
    def _pristine(self) -> dict[int, Any]:
        """The shipment once more. Only what both sides wrote to needs it."""
        reader = Reader(self._parcel, {}, shared=True)
        reader.skips_effects = True
        try:
            reader.load("work")
        except Exception:  # the arrays in dispute then count as clashes
            return {}
        return reader.objects

    def close(self) -> None:
        self._parcel.file.close()
