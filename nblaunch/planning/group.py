"""The surroundings that a plan's ranks start in."""

from __future__ import annotations

import os
import sys
from dataclasses import replace

from nblaunch import system
from nblaunch.errors import OptionError
from nblaunch.events import Group, Placement
from nblaunch.modules import notebook_sources, running_shell, users_module_files
from nblaunch.planning.network import interface_towards
from nblaunch.planning.options import Options
from nblaunch.planning.plan import Plan

# Kaggle sets these for a single process, and torch_xla lets inherited values win.
_TPU_PRESETS = ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID")


def notebook_environment(options: Options) -> dict[str, str]:
    return {**system.environment(), **(options.env or {})}


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise OptionError("The notebook's working folder has been deleted. Go to another with %cd.") from None


def describe_group(plan: Plan) -> Group:
    environment = notebook_environment(plan.options)
    threads = _threads(plan, environment)
    placement = plan.placement or Placement(plan.num_processes, port=plan.options.use_port)
    interface = interface_towards(placement.address)
    environment = {
        "OMP_NUM_THREADS": str(threads),
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "ACCELERATE_MIXED_PRECISION": "no",
        **environment,
        "TORCHELASTIC_MAX_RESTARTS": str(plan.options.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    if running_shell():  # or rich, which draws Lightning's bars, would show nothing until the end
        environment = {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", **environment}
    if plan.options.mixed_precision != "no":
        environment["ACCELERATE_MIXED_PRECISION"] = plan.options.mixed_precision
    {"cpu": _for_cpu, "cuda": _for_gpus, "tpu": _for_tpu}[plan.accelerator](plan, environment)
    return Group(
        size=plan.num_processes,
        accelerator=plan.accelerator,
        backend=plan.backend,
        start_method=plan.start_method,
        gpu_count=len(plan.devices),
        threads=threads,
        placement=placement,
        environment=environment,
        folder=working_folder(),
        import_path=list(map(str, sys.path)),
        own_modules=users_module_files(),
        arguments=list(sys.argv),
        interactive=running_shell() is not None,
    )


def lone_threads(plan: Plan) -> int | None:
    """For a rank that has the cores of the whole group, unless the user chose a number."""
    is_chosen = _chosen_threads(notebook_environment(plan.options))
    return None if is_chosen else _threads(replace(plan, num_processes=1), {})


def _threads(plan: Plan, environment: dict[str, str]) -> int:
    share = system.usable_cores() // plan.num_processes // (1 + (plan.neighbours or 0))
    return _chosen_threads(environment) or max(1, share)


def _chosen_threads(environment: dict[str, str]) -> int | None:
    chosen = environment.get("OMP_NUM_THREADS", "").partition(",")[0]
    if chosen.isdecimal():
        return max(1, int(chosen))
    if "torch" in sys.modules and any("set_num_threads" in source for source in notebook_sources()):
        return int(sys.modules["torch"].get_num_threads())
    return None


def _for_cpu(plan: Plan, environment: dict[str, str]) -> None:
    environment["TORCHELASTIC_RUN_ID"] = plan.options.rdzv_id
    environment["CUDA_VISIBLE_DEVICES"] = ""
    environment["ACCELERATE_USE_CPU"] = "true"  # or each rank's Accelerator() would train alone


def _for_gpus(plan: Plan, environment: dict[str, str]) -> None:
    environment["TORCHELASTIC_RUN_ID"] = plan.options.rdzv_id
    # Renumbered from 0, so that LOCAL_RANK is the device's index, as torchrun scripts assume.
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[device].strip() if visible else str(device) for device in plan.devices]
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(names)


def _for_tpu(plan: Plan, environment: dict[str, str]) -> None:
    # With TORCHELASTIC_RUN_ID, torch_xla would take the ranks for torchrun's and set up the runtime again.
    for name in (*_TPU_PRESETS, "TORCHELASTIC_RUN_ID"):
        if name not in (plan.options.env or {}):
            environment.pop(name, None)
    if plan.options.mixed_precision == "bf16" and "XLA_DOWNCAST_BF16" not in environment:
        environment["XLA_USE_BF16"] = "1"  # Accelerate would set it, but only after the runtime has started
    if environment.get("PJRT_DEVICE") == "CPU":
        environment["CPU_NUM_DEVICES"] = str(plan.num_processes)
    elif len(plan.devices) == 1:
        environment["TPU_VISIBLE_CHIPS"] = str(plan.devices[0])
