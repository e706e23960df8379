"""What stands between a sound plan and its launch, right now."""

from __future__ import annotations

import os
from importlib.util import find_spec

from nblaunch.errors import OptionError
from nblaunch.planning.hardware import detect, tpu_holders
from nblaunch.planning.plan import Plan
from nblaunch.system import cuda_driver_started


def refuse_missing_torch_xla() -> None:
    if not find_spec("torch_xla"):
        raise OptionError("A TPU launch needs torch_xla, which isn't installed. It is nblaunch's `tpu` extra.")


def refuse_obstacles(plan: Plan) -> None:
    if plan.accelerator == "cuda" and plan.start_method == "fork" and cuda_driver_started():
        raise OptionError(
            "This process has used CUDA, which ranks made by start_method='fork' then can't. "
            "Leave start_method out: the default has no such limit."
        )
    if plan.accelerator != "tpu":
        return
    refuse_missing_torch_xla()
    holders = tpu_holders() if detect().tpu_chips else []
    if os.getpid() in holders:
        raise OptionError(
            "This kernel holds the TPU, and only a restart frees it. After restarting, call torch_xla.device() "
            "and the like only inside launched code."
        )
    if holders and not plan.devices:
        raise OptionError(f"The TPU is held by process {', '.join(map(str, holders))}. End that first.")
