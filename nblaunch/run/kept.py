"""Ranks that stay up between cells."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any, NamedTuple

from nblaunch import events, phrases
from nblaunch.errors import OptionError
from nblaunch.modules import users_module_files
from nblaunch.planning.group import notebook_environment, working_folder
from nblaunch.planning.options import Options
from nblaunch.planning.plan import Plan
from nblaunch.run.group_run import GroupRun
from nblaunch.run.handle import Setting
from nblaunch.run.machines import Machines
from nblaunch.run.supervisors import Team
from nblaunch.shipping.shipment import Shipment
from nblaunch.shipping.sync import Sync
from nblaunch.shipping.work import Cell
from nblaunch.shipping.write_back import WriteBack

_STOP = "`%distributed stop` ends them and brings back what they hold."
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


class Surroundings(NamedTuple):
    environment: dict[str, str]
    folder: str

    @staticmethod
    def now(options: Options) -> Surroundings:
        return Surroundings(notebook_environment(options), working_folder())


class KeptRanks:
    def __init__(self, machines: Machines, namespace: dict[str, Any]) -> None:
        plan = machines.plan
        self.plan, self.machines, self.sync = plan, machines, Sync(namespace)
        machines.outlives_runs = True
        self.team: Team | None = None
        self.has_run = self.cut_short = self.was_taken = False
        self.unfit = ""
        self.surroundings = Surroundings.now(plan.options)  # as the ranks have them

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

    def stay(self, surroundings: Surroundings) -> events.Stay:
        (before, folder), (now, new_folder) = self.surroundings, surroundings
        return events.Stay(
            last=False,
            was_taken=self.was_taken,
            is_request=False,
            regroup=self.cut_short,
            variables={name: now.get(name) for name, _ in before.items() ^ now.items()},
            folder=new_folder if new_folder != folder and not self.plan.options.is_remote else None,
            import_path=tuple(map(str, sys.path)),
            own_modules=users_module_files(),
        )

    def describe(self) -> str:
        lines = [f"Kept: {self.plan}."]
        if obstacle := self.obstacle():
            lines.append(f"They can't go on: {obstacle}.")
        if names := self.sync.only_in_ranks():
            lines.append(f"Only in the ranks: {phrases.quoted(names)}.")
        if names := self.sync.stale_variables():
            lines.append(f"Newer in the ranks: {phrases.quoted(names)}.")
        return "\n".join(lines)

    def end(self) -> None:
        if self.team:
            self.team.close(wait=True)
        self.machines.close()
        del self.sync  # a traceback may hold us for long yet


class KeptRun(GroupRun):
    """A cell on kept ranks, or a request for what they hold."""

    def __init__(self, setting: Setting, shipment: Shipment, kept: KeptRanks, last: bool) -> None:
        self._surroundings = Surroundings.now(setting.plan.options) if isinstance(shipment.work, Cell) else None
        stay = kept.stay(self._surroundings) if self._surroundings else events.Stay(last, kept.was_taken, True)
        super().__init__(setting, shipment, kept.sync, stay)
        self._kept: KeptRanks | None = kept

    def _start_team(self, attempt: int) -> Team:
        assert self._kept
        self._kept.team = self._kept.team or super()._start_team(attempt)
        return self._kept.team

    def _collect(self) -> None:
        kept, self._kept = self._kept, None  # the run outlives the ranks, and must not hold their objects
        if kept is None or self._pending is None:
            return
        shipment = self._pending[0]
        try:
            if self._state.running_since and self._task.stays:
                self._record_arrival(kept, shipment)
                self._take_replies(kept, shipment)
        finally:
            self._pending = self._answers = None
            for reply in self._replies.values():
                reply.file.close()

    def _record_arrival(self, kept: KeptRanks, shipment: Shipment) -> None:
        arrived, kept.was_taken = self._unsent, False
        if self._task.runs_code:
            kept.cut_short = self._state.status != "done"
        if not arrived:
            return
        kept.has_run, kept.surroundings = True, self._surroundings or kept.surroundings
        kept.sync.record_delivery(shipment)
        kept.sync.record_unsent(arrived, self._ranks[0])
        if self._task.runs_code:
            is_partial = len(arrived) < len(self._ranks)
            kept.unfit = (
                "not every rank got what was sent" if is_partial else max(each.unfit for each in arrived.values())
            )

    def _take_replies(self, kept: KeptRanks, shipment: Shipment) -> None:
        """All or none. What isn't taken, the ranks send again when it is next needed."""
        if not self._replies or self._unsent.keys() - self._replies.keys():
            return
        answers = self._open("The kept ranks still hold them. Free some memory, and try again.")
        write_back: WriteBack = kept.sync.settle(
            work if isinstance(work := shipment.work, Cell) else None, answers, self._ranks
        )
        kept.was_taken = True
        self._finish(write_back)
