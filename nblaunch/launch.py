"""The one way in which anything is launched: plan, ship, start, show."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from nblaunch import phrases
from nblaunch.errors import OptionError
from nblaunch.events import Group
from nblaunch.folds import identity
from nblaunch.folds.places import places_for
from nblaunch.folds.run import FoldRun
from nblaunch.folds.store import FoldStore, open_resumable
from nblaunch.node.interpreter import Warmth
from nblaunch.planning import obstacles
from nblaunch.planning.group import describe_group, notebook_environment
from nblaunch.planning.hardware import detect
from nblaunch.planning.options import FoldOptions, parse_options
from nblaunch.planning.plan import Plan, make_plan
from nblaunch.run.folder import RunFolder
from nblaunch.run.group_run import GroupRun
from nblaunch.run.handle import Run, Setting
from nblaunch.run.kept import KeptRanks, KeptRun
from nblaunch.run.secrets import Secrets
from nblaunch.run.servers import Supervisor, server, start_group
from nblaunch.run.session import Shared
from nblaunch.run.spare import spare
from nblaunch.run.state import RunState
from nblaunch.shipping.outbound import Needs, Shipment, ship
from nblaunch.shipping.work import Cell, Work
from nblaunch.system import usable_cores
from nblaunch.view.choice import choose_view
from nblaunch.worker import context

R = TypeVar("R", bound=Run)

_LINES_KEPT_OF_ALL_FOLDS = 30_000

_last_run: Run | None = None


def last_run() -> Run | None:
    """The latest run, or None before the first."""
    return _last_run


def plan_for(given: Mapping[str, Any]) -> Plan:
    options = parse_options(given)
    environment = {**os.environ, **(options.env or {})}
    if options.accelerator == "tpu" and not environment.get("COLAB_TPU_ADDR"):
        obstacles.refuse_missing_torch_xla()
    return make_plan(options, detect(), environment, sys.platform)


def launch(plan: Plan, work: Work, namespace: dict[str, Any], needs: Needs, background: bool = False) -> Run:
    """Unless in the background, the ranks start when the run is waited for."""
    group, warmth = describe_group(plan), _get_ready(plan, namespace)
    shipment = ship(work, namespace, needs, plan.num_processes)
    spare.expect(plan)

    def start_attempt(attempt: int) -> Supervisor:
        wanted = group._replace(environment={**group.environment, "TORCHELASTIC_RESTART_COUNT": str(attempt)})
        return spare.take(wanted, warmth) or start_group(wanted, warmth)

    setting = _setting(plan, repr(plan), shipment, plan.num_processes, background)
    return _begin(GroupRun(setting, shipment, start_attempt), background)


def launch_folds(
    whole: Plan, options: FoldOptions, work: Work, namespace: dict[str, Any], needs: Needs, background: bool = False
) -> FoldRun:
    count = len(work.folds or ())
    plans = places_for(whole, options, count, detect(), usable_cores())
    warmth = _get_ready(plans[0], namespace)
    shipment = ship(work, namespace, needs, options.ranks_per_fold)
    spare.forget()
    together = replace(whole, num_processes=options.ranks_per_fold)
    each = f" of {options.ranks_per_fold} ranks" if options.ranks_per_fold > 1 else ""
    title = f"{phrases.count(count, 'fold')}{each}, {len(plans)} at a time {together.where} ({whole.start_method})"
    try:
        setting = _setting(together, title, shipment, count, background, noun="fold")
        store = _store_for(options, shipment, setting)
    except BaseException:
        shipment.parcel.file.close()
        raise
    places = [functools.partial(_start_in_place, describe_group(plan), warmth) for plan in plans]
    return _begin(FoldRun(setting, shipment, list(places), options, store), background)


def _store_for(options: FoldOptions, shipment: Shipment, setting: Setting) -> FoldStore:
    if not options.resume:
        names = [f"fold{row.rank}" for row in setting.state.ranks]
        with contextlib.suppress(OSError):  # results then stay in memory
            setting.shared.folder.make()
        return FoldStore(setting.shared.folder.path, names, durable=False)
    inputs, items = identity.digests(shipment, options.ranks_per_fold, setting.plan.options.env or {})
    store, differences = open_resumable(Path(options.resume), inputs, items)
    if differences:
        changed = ", ".join(differences[:8])
        setting.state.note(f"Other folds in {options.resume} are kept but not reused. Changed since: {changed}.")
    return store


def _start_in_place(group: Group, warmth: Warmth, ahead: bool) -> Supervisor:
    return start_group(group._replace(ahead=ahead), warmth)


def launch_on_kept(kept: KeptRanks, plan: Plan, cell: Cell, namespace: dict[str, Any], needs: Needs | None) -> Run:
    """Without `needs`, this is the last task: nothing is sent, and everything comes back."""
    spare.forget()
    warmth = None if kept.supervisor else _get_ready(plan, namespace)
    if needs:
        shipment = kept.ledger.ship(cell, needs, plan.num_processes)
    else:
        shipment = kept.ledger.ship_nothing(cell, plan.num_processes)
    setting = _setting(plan, f"{plan}, kept", shipment, plan.num_processes, background=False)
    if warmth:
        kept.start(describe_group(plan), warmth)
    return _begin(KeptRun(setting, shipment, kept, last=needs is None), background=False)


def _get_ready(plan: Plan, namespace: dict[str, Any]) -> Warmth:
    if context.current():
        raise OptionError("This is already a rank of a launch, and a rank can't launch others.")
    obstacles.refuse_obstacles(plan, detect())
    warmth = server.warmth(notebook_environment(plan), namespace)
    if plan.start_method == "forkserver":
        server.warm(warmth)  # it can import while we pickle
    return warmth


def _setting(plan: Plan, title: str, shipment: Shipment, size: int, background: bool, noun: str = "rank") -> Setting:
    gpu_held, view = _release_gpu_cache(), choose_view(plan.options, background)
    sent = f"{phrases.size(shipment.parcel.size)} sent" + (f" ({shipment.largest})" if shipment.largest else "")
    title = " · ".join([title, sent, *([f"the notebook holds {gpu_held}"] if gpu_held else [])])
    tail_lines = view.tail_lines if size < 100 else max(30, _LINES_KEPT_OF_ALL_FOLDS // size)
    state = RunState(title, size, time.monotonic(), tail_lines, noun)
    state.notes += shipment.notes
    shared = Shared(RunFolder(plan.options.log_dir), Secrets(plan.options.env or {}))
    return Setting(plan, state, shared, view, gpu_held)


def _begin(run: R, background: bool) -> R:
    global _last_run
    _last_run = run
    if background:
        run._start_in_background()
    return run


def _release_gpu_cache() -> str:
    """Give the ranks what the notebook can spare, and say what it can't."""
    if not torch.cuda.is_initialized():
        return ""
    torch.cuda.empty_cache()
    held = {index: torch.cuda.memory_reserved(index) for index in range(torch.cuda.device_count())}
    return ", ".join(f"{phrases.size(size)} on GPU {index}" for index, size in held.items() if size)
