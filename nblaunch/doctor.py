"""What is here, what a launch would do with it, what stands in the way, and how quick its collectives are."""

from __future__ import annotations

import contextlib
import io
import os
import platform
import shutil
import statistics
import time
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

import torch

from nblaunch import phrases
from nblaunch.errors import LaunchError, OptionError
from nblaunch.launch import launch_call, plan_here
from nblaunch.planning import obstacles
from nblaunch.planning.hardware import Hardware, detect
from nblaunch.planning.options import parse_options
from nblaunch.ranks import context
from nblaunch.shipping.work import Call
from nblaunch.system import free_memory, usable_cores

_PACKAGES = ("nblaunch", "torch", "torch_xla", "cloudpickle", "ipython", "ipywidgets")
_SIZES = (2**10, 2**20, 2**24)
_SMALL_SHM_BYTES = 2**30
_BUSY_SHARE = 0.1
_TIMEOUT_S = 120


def doctor(given: Mapping[str, Any]) -> bool:
    """Print the report, and return whether a launch worked."""
    hardware, versions = detect(), _versions()
    _line("Platform", f"{_host()}, Python {platform.python_version()}")
    _line("Versions", ", ".join(map(" ".join, versions.items())))
    _line("Devices", _devices(hardware))
    for obstacle in _obstacles(versions):
        _line("Obstacle", obstacle)
    try:
        if not (options := parse_options(given)).is_remote:
            _line("Plan", repr(plan := plan_here(options)))
            obstacles.refuse_obstacles(plan)
            if plan.accelerator == "cpu" and not options.num_processes:
                given = {**given, "num_processes": 2}
        reports = _measure({**given, "timeout": _TIMEOUT_S})
    except (OptionError, LaunchError) as error:
        _line("Obstacle", str(error))
        return False
    for number, (_, busy) in enumerate(reports):
        if busy:
            _line("Obstacle", f"Rank {number}'s GPU is busy: {phrases.size(busy)} of it is in use.")
    for size, seconds in reports[0][0].items():
        _line(
            "All-reduce",
            f"{phrases.size(size):>7} among {phrases.count(len(reports), 'rank')}: {seconds * 1000:.2f} ms",
        )
    return True


def _line(label: str, text: str) -> None:
    print(f"{label + ':':12}{text}", flush=True)


def _host() -> str:
    # Kaggle's image sets Colab's variable too.
    hosts = {"KAGGLE_KERNEL_RUN_TYPE": "Kaggle", "COLAB_RELEASE_TAG": "Colab", "SLURM_JOB_ID": "Slurm"}
    return ", ".join([platform.platform(terse=True), *[name for each, name in hosts.items() if each in os.environ][:1]])


def _versions() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _devices(hardware: Hardware) -> str:
    counts = {"CPU core": usable_cores(), "GPU": hardware.gpus, "TPU core": hardware.tpu_cores}
    return ", ".join(
        [*(phrases.count(count, noun) for noun, count in counts.items()), f"{phrases.size(free_memory())} free"]
    )


def _obstacles(versions: dict[str, str]) -> Iterator[str]:
    if "torch_xla" in versions and versions["torch_xla"].split(".")[:2] != torch.__version__.split(".")[:2]:
        yield f"torch_xla {versions['torch_xla']} needs the torch of its own version, not {torch.__version__}."
    if os.path.isdir("/dev/shm") and (free := shutil.disk_usage("/dev/shm").free) < _SMALL_SHM_BYTES:
        yield f"/dev/shm has only {phrases.size(free)} free. Loader workers and NCCL need it; nblaunch doesn't."


def _measure(given: Mapping[str, Any]) -> list[tuple[dict[int, float], int]]:
    with contextlib.redirect_stderr(io.StringIO()):
        return list(filter(None, launch_call({**given, "mode": "each"}, Call(_probe), {}).wait()))


def _probe() -> tuple[dict[int, float], int]:
    """In each rank: the median time of an all-reduce by its size, and how much of the GPU others hold."""
    device = context.device()
    free, total = torch.cuda.mem_get_info() if device.type == "cuda" else (1, 1)
    times = {
        size: statistics.median(_time_all_reduce(torch.zeros(size // 4, device=device)) for _ in range(7))
        for size in _SIZES
    }
    return times, total - free if total - free > _BUSY_SHARE * total else 0


def _time_all_reduce(tensor: torch.Tensor) -> float:
    started = time.perf_counter()
    if tensor.device.type == "xla":
        from nblaunch.training.xla import sum_over_ranks

        tensor = sum_over_ranks(tensor)
    else:
        torch.distributed.all_reduce(tensor)
    tensor[0].item()
    return time.perf_counter() - started
