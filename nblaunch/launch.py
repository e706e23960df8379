"""The one way in which anything is launched: find machines, ship, start, show."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from nblaunch import phrases
from nblaunch.errors import OptionError, lack_of_resources
from nblaunch.folds.inputs import Inputs
from nblaunch.folds.resume import ResumeStore
from nblaunch.folds.run import FoldRun
from nblaunch.folds.store import FoldStore
from nblaunch.mode import Mode, choose_mode, fixed_mode
from nblaunch.planning import obstacles
from nblaunch.planning.group import notebook_environment, working_folder
from nblaunch.planning.hardware import detect
from nblaunch.planning.options import FoldOptions, Options, parse_options
from nblaunch.planning.plan import Plan, make_plan
from nblaunch.ranks import context
from nblaunch.run.folder import RunFolder
from nblaunch.run.group_run import GroupRun
from nblaunch.run.handle import Run, Setting, start_in_background
from nblaunch.run.kept import KeptRanks, KeptRun
from nblaunch.run.machines import Machines
from nblaunch.run.secrets import Secrets
from nblaunch.run.session import Shared
from nblaunch.run.spare import spare
from nblaunch.run.state import RunState
from nblaunch.shipping.baseline import BackgroundBaseline, Baseline
from nblaunch.shipping.send import ship
from nblaunch.shipping.settings import read_settings
from nblaunch.shipping.shipment import Needs, Shipment
from nblaunch.shipping.work import Call, Cell, Fetch
from nblaunch.system import require_descriptors
from nblaunch.view.choice import choose_view

R = TypeVar("R", bound=Run)

_LINES_KEPT_OF_ALL_FOLDS = 30_000
_SPARE_DESCRIPTORS = 16
_ON_EACH = Mode(None)

_last_run: Run | None = None


def last_run() -> Run | None:
    """The latest run, or None before the first."""
    return _last_run


def plan_here(options: Options) -> Plan:
    environment = notebook_environment(options)
    if options.accelerator == "tpu" and not environment.get("COLAB_TPU_ADDR"):
        obstacles.refuse_missing_torch_xla()
    return make_plan(options, detect(), environment, sys.platform)


def expect_a_first_launch() -> None:
    """Most likely it is on every GPU, or on two ranks where there aren't several."""
    read_settings()  # the first reading imports some of torch
    if _last_run is None:
        with contextlib.suppress(OptionError):
            spare.expect(plan_here(Options(num_processes=max(2, detect().gpus))))


@contextlib.contextmanager
def explaining_shortages() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if message := lack_of_resources(error):
            raise OptionError(message) from None
        raise


@contextlib.contextmanager
def machines_for(given: Mapping[str, Any], namespace: dict[str, Any]) -> Iterator[Machines]:
    """If the block ends without an error, a run has them and will let them go."""
    if context.current():
        raise OptionError("This is already a rank of a launch, and a rank can't launch others.")
    with explaining_shortages():
        machines = _machines(parse_options(given), namespace)
        try:
            # Or the lack would show only at the end, when each rank's results need one.
            require_descriptors(2 * machines.plan.world_size + _SPARE_DESCRIPTORS)
            machines.get_ready(namespace)
            yield machines
        except BaseException:
            machines.close()
            raise


def _machines(options: Options, namespace: dict[str, Any]) -> Machines:
    working_folder()
    if options.is_remote:
        from nblaunch.remote.fleet import Fleet

        return Fleet(options, namespace)
    if options.num_nodes > 1:
        from nblaunch.remote.federation import Federation

        return Federation(plan_here(options))
    return Machines(plan_here(options))


def launch(
    machines: Machines, work: Call | Cell, namespace: dict[str, Any], needs: Needs, background: bool = False
) -> Run:
    """Unless in the background, the ranks start when the run is waited for."""
    plan = machines.plan
    shipment, mode = _ship(plan, work, namespace, needs)
    with _checked(shipment, machines):
        spare.expect(plan)
        setting = _setting(machines, plan, shipment, background, mode=mode)
        return _begin(GroupRun(setting, shipment, _baseline(shipment, background)), background)


def launch_folds(
    machines: Machines,
    options: FoldOptions,
    work: Call | Cell,
    namespace: dict[str, Any],
    needs: Needs,
    background: bool = False,
) -> FoldRun:
    count, size = len(work.folds or ()), options.ranks_per_fold
    plan, places = replace(machines.plan, num_processes=size, placement=None), machines.places(options, count)
    shipment, mode = _ship(replace(plan, neighbours=len(places) - 1), work, namespace, needs)
    with _checked(shipment, machines):
        spare.forget()
        each = f" of {size} ranks" if size > 1 else ""
        title = f"{phrases.count(count, 'fold')}{each}, {len(places)} at a time {plan.where} ({plan.start_method})"
        setting = _setting(machines, plan, shipment, background, title, count, mode)
        store = _store_for(options, shipment, setting)
        return _begin(FoldRun(setting, shipment, _baseline(shipment, background), places, options, store), background)


def launch_on_kept(kept: KeptRanks, plan: Plan, shipment: Shipment) -> Run:
    with _checked(shipment, None if kept.team else kept.machines):
        if not kept.team:
            spare.expect(None)
        setting = _setting(kept.machines, plan, shipment, False, f"{plan}, kept")
        setting.state.is_follow_up = kept.has_run
        return _begin(KeptRun(setting, shipment, kept, last=False), background=False)


def ask_kept(kept: KeptRanks, fetch: Fetch, last: bool = False) -> None:
    """It takes the place of the last run only if it leaves something to look at."""
    plan, shipment = (
        replace(kept.plan, options=replace(kept.plan.options, timeout=None, debug=False)),
        kept.sync.request(fetch),
    )
    with _checked(shipment, None):
        setting = _setting(kept.machines, plan, shipment, False, "Bringing values back from the kept ranks")
        setting.state.is_follow_up = True
        run = KeptRun(setting, shipment, kept, last)
    run.wait()
    if run.changed:
        _begin(run, background=False)


def launch_call(given: Mapping[str, Any], call: Call, namespace: dict[str, Any], background: bool = False) -> Run:
    with machines_for(given, namespace) as machines:
        return launch(machines, call, namespace, Needs(), background)


@contextlib.contextmanager
def _checked(shipment: Shipment, machines: Machines | None) -> Iterator[Shipment]:
    try:
        if machines:
            machines.check(shipment)
        yield shipment
    except BaseException:
        shipment.parcel.file.close()  # a traceback may hold it for long
        raise


def _ship(plan: Plan, work: Call | Cell, namespace: dict[str, Any], needs: Needs) -> tuple[Shipment, Mode]:
    """Pickling is what finds the code, so the mode may have to wait for it."""
    mode = fixed_mode(plan, work)
    shipment = ship(work, namespace, needs, plan.world_size, may_run_once=mode is None)
    if mode is None:
        mode = choose_mode(plan, shipment)
        if not mode.division and shipment.needs_one_process:
            shipment.parcel.file.close()
            shipment = ship(work, namespace, needs, plan.world_size)  # which refuses it by name
    return shipment, mode


def _baseline(shipment: Shipment, background: bool) -> Baseline:
    return BackgroundBaseline(shipment) if background and isinstance(shipment.work, Cell) else Baseline(shipment)


def _store_for(options: FoldOptions, shipment: Shipment, setting: Setting) -> FoldStore:
    if not options.resume:
        with contextlib.suppress(OSError):  # results then stay in memory
            setting.shared.folder.make()
        return FoldStore(setting.shared.folder.path)
    inputs = Inputs(shipment, options.ranks_per_fold, setting.plan.options, Path(options.resume))
    store = ResumeStore(Path(options.resume), inputs)
    setting.state.notes += store.notes
    return store


def _setting(
    machines: Machines,
    plan: Plan,
    shipment: Shipment,
    background: bool,
    title: str = "",
    folds: int = 0,
    mode: Mode = _ON_EACH,
) -> Setting:
    gpu_held, view, size = _release_gpu_cache(), choose_view(plan, background), folds or plan.world_size
    sent = f"{phrases.size(shipment.parcel.size)} sent" + (f" ({shipment.largest})" if shipment.largest else "")
    title = " · ".join(
        filter(None, [title or repr(plan), str(mode), sent, gpu_held and f"the notebook holds {gpu_held}"])
    )
    tail_lines = view.tail_lines if folds < 100 else max(30, _LINES_KEPT_OF_ALL_FOLDS // folds)
    state = RunState(title, size, time.monotonic(), tail_lines, "fold" if folds else "rank")
    state.notes += shipment.notes
    shared = Shared(RunFolder(plan.options.log_dir), Secrets(plan.options.env or {}))
    return Setting(plan, state, shared, view, gpu_held, machines, mode.division)


def _begin(run: R, background: bool) -> R:
    global _last_run
    _last_run = run
    if background:
        start_in_background(run)
    return run


def _release_gpu_cache() -> str:
    """Give the ranks what the notebook can spare, and say what it can't."""
    if not torch.cuda.is_initialized():
        return ""
    torch.cuda.empty_cache()
    held = {index: torch.cuda.memory_reserved(index) for index in range(torch.cuda.device_count())}
    return ", ".join(f"{phrases.size(size)} on GPU {index}" for index, size in held.items() if size)
