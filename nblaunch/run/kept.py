"""Ranks that stay up between cells."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import Any

from nblaunch import events, phrases
from nblaunch.errors import OptionError
from nblaunch.planning.group import notebook_environment
from nblaunch.planning.options import Options
from nblaunch.planning.plan import Plan
from nblaunch.run.group_run import GroupRun
from nblaunch.run.handle import Setting
from nblaunch.run.machines import Machines
from nblaunch.run.supervisors import Team
from nblaunch.shipping.ledger import Ledger
from nblaunch.shipping.randomness import restore_random_state
from nblaunch.shipping.receipt import Receipt, receive
from nblaunch.shipping.shipment import Shipment

_STOP = "`%distributed stop` ends them and brings back what rank 0 holds."
_FIXED_AT_START = (
    "num_processes",
    "accelerator",
    "devices",
    "start_method",
    "mixed_precision",
    "use_port",
    "hosts",
    "slurm",
)


class KeptRanks:
    def __init__(self, machines: Machines, namespace: dict[str, Any]) -> None:
        plan = machines.plan
        self.plan, self.machines, self.ledger = plan, machines, Ledger(namespace)
        machines.outlives_runs = True
        self.team: Team | None = None
        self.has_run = self.cut_short = False
        self.unfit = ""
        self._environment, self._folder = notebook_environment(plan.options), os.getcwd()

    def plan_for(self, options: Options) -> Plan:
        """The plan of a later cell, which may repeat what the ranks were started with but not change it."""
        for name in _FIXED_AT_START:
            asked, has = getattr(options, name), getattr(self.plan, name, getattr(self.plan.options, name))
            if asked not in (has, getattr(Options(), name)):
                raise OptionError(f"Ranks are being kept ({self.plan}), and this cell asks for {name}={asked}. {_STOP}")
        env = {**(self.plan.options.env or {}), **(options.env or {})}
        return replace(self.plan, options=replace(options, env=env))

    def obstacle(self) -> str:
        """Why no cell can run on them, if that is so."""
        if self.team and not self.team.is_intact():
            gone = phrases.ranks(self.team.exited) if self.team.exited else "their supervisor"
            return f"{gone} died"
        return f"a cell was cut short, and {self.unfit}" if self.cut_short and self.unfit else ""

    def can_answer(self) -> bool:
        self.obstacle()
        return self.team is not None and self.team.is_running and 0 not in self.team.exited

    def refuse_if_broken(self) -> None:
        if obstacle := self.obstacle():
            raise OptionError(f"The kept ranks can't go on: {obstacle}. {_STOP}")

    def stay(self, options: Options, last: bool) -> events.Stay:
        before, self._environment = self._environment, notebook_environment(options)
        variables = {name: self._environment.get(name) for name, _ in before.items() ^ self._environment.items()}
        moved, self._folder = os.getcwd() != self._folder, os.getcwd()
        return events.Stay(
            last,
            self.cut_short and not last,
            variables,
            self._folder if moved and not self.plan.options.is_remote else None,
            list(map(str, sys.path)),
        )

    def describe(self) -> str:
        lines = [f"Kept: {self.plan}."]
        if obstacle := self.obstacle():
            lines.append(f"They can't go on: {obstacle}.")
        if self.ledger.held_by_ranks():
            lines.append(f"Only in the ranks: {phrases.quoted(self.ledger.held_by_ranks())}.")
        if self.ledger.stale_names():
            lines.append(f"Stale in the notebook: {phrases.quoted(self.ledger.stale_names())}.")
        return "\n".join(lines)

    def end(self) -> None:
        if self.team:
            self.team.close(wait=True)
        self.machines.close()
        del self.ledger  # a traceback may hold us for long yet


class KeptRun(GroupRun):
    def __init__(self, setting: Setting, shipment: Shipment, kept: KeptRanks, last: bool) -> None:
        super().__init__(setting, shipment, kept.stay(setting.plan.options, last))
        self._kept: KeptRanks | None = kept
        self._is_last = last

    def _start_team(self, attempt: int) -> Team:
        assert self._kept
        self._kept.team = self._kept.team or super()._start_team(attempt)
        return self._kept.team

    def _receive(self, reply: events.Parcel, shipment: Shipment) -> Receipt:
        assert self._kept
        receipt = receive(reply, shipment, self._kept.ledger.objects)
        if receipt.summary.random_state and self._is_last and not self._kept.ledger.notebook_drew_numbers():
            restore_random_state(receipt.summary.random_state)
        return receipt

    def _take(self, receipts: dict[int, Receipt], shipment: Shipment) -> None:
        super()._take(receipts, shipment)
        kept, self._kept = self._kept, None  # the run outlives the ranks, and must not hold their objects
        if kept is None or self._is_last:
            return
        kept.has_run |= 0 in receipts
        kept.cut_short = self._state.status != "done"
        kept.unfit = next((each.summary.unfit for each in receipts.values() if each.summary.unfit), "")
        if len(receipts) < len(self._state.ranks):
            kept.unfit = "not every rank got what was sent"
        if 0 in receipts:
            kept.ledger.record_receipt(receipts[0], shipment)
        if stale := kept.ledger.stale_names():
            self._state.note(f"Stale in the notebook until `--out` or `%distributed stop`: {phrases.quoted(stale)}.")
