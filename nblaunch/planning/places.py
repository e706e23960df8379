"""Where folds run: how many at a time, and on which devices."""

from __future__ import annotations

from dataclasses import replace

from nblaunch import phrases
from nblaunch.errors import OptionError
from nblaunch.planning.hardware import Hardware
from nblaunch.planning.options import MOST_RANKS, FoldOptions
from nblaunch.planning.plan import Plan


def places_for(whole: Plan, options: FoldOptions, fold_count: int, hardware: Hardware, cores: int) -> list[Plan]:
    """A plan for each fold that runs at one time. `whole` is that of a launch on every device."""
    size = options.ranks_per_fold
    devices = _tpu_chips(whole, options, hardware) if whole.accelerator == "tpu" else whole.devices
    available = len(devices) if devices else 1 if whole.accelerator == "tpu" else min(cores, MOST_RANKS)
    workers = min(options.num_workers or max(1, available // size), fold_count)
    if workers * size > MOST_RANKS:
        raise OptionError(
            f"{workers} folds at a time of {phrases.count(size, 'rank')} each are more than {MOST_RANKS} ranks."
        )
    places = []
    for worker in range(workers):
        own = [devices[(worker * size + rank) % len(devices)] for rank in range(size)] if devices else []
        places.append(replace(whole, num_processes=size, devices=tuple(dict.fromkeys(own)), neighbours=workers - 1))
    return places


def _tpu_chips(whole: Plan, options: FoldOptions, hardware: Hardware) -> tuple[int, ...]:
    if not hardware.tpu_chips:  # XLA's CPU runtime, or a remote TPU
        return ()
    chips = whole.devices or tuple(range(hardware.tpu_chips))
    if options.ranks_per_fold not in (1, hardware.tpu_cores):
        raise OptionError(f"A fold can have 1 TPU core or all {hardware.tpu_cores}, not {options.ranks_per_fold}.")
    if (options.num_workers or 1) > (len(chips) if options.ranks_per_fold == 1 else 1):
        raise OptionError(f"A TPU chip serves one process, so {options.num_workers} such folds can't run at a time.")
    return chips if options.ranks_per_fold == 1 else ()
