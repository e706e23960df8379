"""Run a notebook cell or function on every GPU or TPU core."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nblaunch.errors import LaunchError, OptionError, ShippingError

if TYPE_CHECKING:
    from nblaunch.extension import load_ipython_extension, unload_ipython_extension
    from nblaunch.launch import last_run
    from nblaunch.launcher import notebook_launcher, plan, run_folds, start
    from nblaunch.ranks.collectives import all_reduce, barrier, broadcast, gather, lock, rank_zero_first
    from nblaunch.ranks.context import device, local_rank, log, rank, world_size
    from nblaunch.run.handle import Run
    from nblaunch.training.loaders import split
    from nblaunch.training.prepare import prepare, unwrap

__version__ = "0.1.0"

# Names load on first use, so that `import nblaunch` never waits for torch.
_HOMES = {
    "extension": ("load_ipython_extension", "unload_ipython_extension"),
    "launch": ("last_run",),
    "launcher": ("notebook_launcher", "plan", "run_folds", "start"),
    "run.handle": ("Run",),
    "training.loaders": ("split",),
    "training.prepare": ("prepare", "unwrap"),
    "ranks.collectives": ("all_reduce", "barrier", "broadcast", "gather", "lock", "rank_zero_first"),
    "ranks.context": ("device", "local_rank", "log", "rank", "world_size"),
}

__all__ = [
    "LaunchError",
    "OptionError",
    "Run",
    "ShippingError",
    "all_reduce",
    "barrier",
    "broadcast",
    "device",
    "gather",
    "last_run",
    "load_ipython_extension",
    "local_rank",
    "lock",
    "log",
    "notebook_launcher",
    "plan",
    "prepare",
    "rank",
    "rank_zero_first",
    "run_folds",
    "split",
    "start",
    "unload_ipython_extension",
    "unwrap",
    "world_size",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            _refuse_windows()
            globals()[name] = getattr(import_module(f"nblaunch.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'nblaunch' has no attribute {name!r}")


def _refuse_windows() -> None:
    if sys.platform == "win32":
        raise OptionError(
            "nblaunch needs Linux or macOS. On Windows, use WSL: https://learn.microsoft.com/windows/wsl/"
        )


def __dir__() -> list[str]:
    return __all__
