"""Count devices without starting their runtimes, which would tie them to the kernel."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

_GOOGLE = "0x1ae0"
_CORES_PER_CHIP = {"0x0027": 2, "0x005e": 1, "0x0062": 1, "0x0063": 1, "0x006f": 1, "0x0076": 1}
_TPU_FILE = re.compile(r"/dev/(vfio/|accel)\d+")


class Hardware(NamedTuple):
    gpus: int = 0
    tpu_chips: int = 0
    tpu_cores: int = 0


def detect(pci: Path = Path("/sys/bus/pci/devices")) -> Hardware:
    import torch

    cores = _cores_of_each_chip(pci)
    return Hardware(torch.cuda.device_count(), len(cores), sum(cores))


@functools.cache
def _cores_of_each_chip(pci: Path) -> list[int]:
    cores = []
    for device in pci.glob("*"):
        with contextlib.suppress(OSError, KeyError):
            if (device / "vendor").read_text().strip() == _GOOGLE:
                cores.append(_CORES_PER_CHIP[(device / "device").read_text().strip()])
    return cores


def tpu_holders(proc: Path = Path("/proc")) -> list[int]:
    """The ids of the processes that have a TPU open."""
    holders = set()
    for process in proc.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if _TPU_FILE.fullmatch(os.readlink(descriptor)):
                        holders.add(int(process.name))
    return sorted(holders)
