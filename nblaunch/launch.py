"""The one way in which anything is launched: plan, ship, start, show."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from nblaunch import events, phrases
from nblaunch.errors import OptionError
from nblaunch.planning import obstacles
from nblaunch.planning.group import describe_group, notebook_environment
from nblaunch.planning.hardware import detect
from nblaunch.planning.options import parse_options
from nblaunch.planning.plan import Plan, make_plan
from nblaunch.run.folder import RunFolder
from nblaunch.run.handle import Run
from nblaunch.run.monitor import Monitor
from nblaunch.run.servers import Supervisor, server, start_group
from nblaunch.run.spare import spare
from nblaunch.run.state import RunState
from nblaunch.shipping.outbound import Needs, Shipment, ship
from nblaunch.shipping.work import Work
from nblaunch.view.choice import choose_view
from nblaunch.worker import context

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


def launch(plan: Plan, work: Work, namespace: dict[str, Any], needs: Needs) -> Run:
    """The ranks start when the run is waited for."""
    global _last_run
    if context.current():
        raise OptionError("This is already a rank of a launch, and a rank can't launch others.")
    obstacles.refuse_obstacles(plan, detect())
    folder = RunFolder(plan.options.log_dir)
    group, warmth = describe_group(plan), server.warmth(notebook_environment(plan), namespace)
    if plan.start_method == "forkserver":
        server.warm(warmth)  # it can import while we pickle
    shipment = ship(work, namespace, needs, plan.num_processes)
    spare.expect(plan)
    gpu_held = _release_gpu_cache()

    def start_attempt(attempt: int) -> Supervisor:
        environment = {**group.environment, "TORCHELASTIC_RESTART_COUNT": str(attempt)}
        wanted = group._replace(environment=environment)
        return spare.take(wanted, warmth) or start_group(wanted, warmth)

    view = choose_view(plan.options)
    state = RunState(_title(plan, shipment, gpu_held), plan.num_processes, time.monotonic(), view.tail_lines)
    state.notes += shipment.notes
    task = events.Task(shipment.parcel, str(folder.path), plan.options.debug)
    monitor = Monitor(state, plan.options, folder, task, start_attempt)
    _last_run = Run(plan, shipment, state, monitor, folder, view, gpu_held)
    return _last_run


def _release_gpu_cache() -> str:
    """Give the ranks what the notebook can spare, and say what it can't."""
    import torch

    if not torch.cuda.is_initialized():
        return ""
    torch.cuda.empty_cache()
    held = {index: torch.cuda.memory_reserved(index) for index in range(torch.cuda.device_count())}
    return ", ".join(f"{phrases.size(size)} on GPU {index}" for index, size in held.items() if size)


def _title(plan: Plan, shipment: Shipment, gpu_held: str) -> str:
    sent = f"{phrases.size(shipment.parcel.size)} sent" + (f" ({shipment.largest})" if shipment.largest else "")
    return " · ".join([repr(plan), sent, *([f"the notebook holds {gpu_held}"] if gpu_held else [])])
