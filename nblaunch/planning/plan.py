"""From options, platform and hardware to a plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nblaunch import phrases
from nblaunch.errors import OptionError
from nblaunch.events import Placement
from nblaunch.planning.hardware import Hardware
from nblaunch.planning.options import Options

_COLAB_NODE_CORES = 8


@dataclass(frozen=True, repr=False)
class Plan:
    """What a launch would do."""

    accelerator: str
    start_method: str
    num_processes: int
    devices: tuple[int, ...]
    options: Options
    placement: Placement | None = None  # on one of several machines
    neighbours: int | None = None  # for a fold: how many others run beside it

    @property
    def world_size(self) -> int:
        return self.placement.world_size if self.placement else self.num_processes

    @property
    def shares_gpus(self) -> bool:
        return self.accelerator == "cuda" and self.num_processes > len(self.devices)

    @property
    def backend(self) -> str:
        """The default process group's. NCCL refuses two ranks on one GPU."""
        is_lone_fold = self.neighbours is not None and self.num_processes == 1  # not worth NCCL's start-up
        return (
            "gloo"
            if self.shares_gpus or (is_lone_fold and self.accelerator == "cuda")
            else {"cpu": "gloo", "cuda": "nccl", "tpu": "xla"}[self.accelerator]
        )

    @property
    def where(self) -> str:
        gpus = phrases.ranks(self.devices, "GPU")
        return {"cpu": "on CPU", "tpu": "on TPU", "cuda": f"{'sharing' if self.shares_gpus else 'on'} {gpus}"}[
            self.accelerator
        ]

    def __repr__(self) -> str:
        machines = (
            f" of {self.placement.node_count} machines" if self.placement and self.placement.node_count > 1 else ""
        )
        return f"{phrases.count(self.world_size, 'rank')} {self.where}{machines} ({self.backend}, {self.start_method})"


def make_plan(options: Options, hardware: Hardware, environment: Mapping[str, str], platform: str) -> Plan:
    colab_node = bool(environment.get("COLAB_TPU_ADDR"))
    accelerator = options.accelerator
    if accelerator == "auto":
        has_gpu = hardware.gpus or options.devices
        accelerator = "tpu" if colab_node or hardware.tpu_cores else "cuda" if has_gpu else "cpu"

    if accelerator == "cuda":
        devices = _gpus(options, hardware.gpus)
        count = options.num_processes or len(devices)
    elif accelerator == "tpu":
        devices, count = options.devices or (), _tpu_cores(options, hardware, environment)
    elif options.devices:
        raise OptionError("`devices` chooses GPUs or TPU chips, but this launch is on the CPU.")
    else:
        devices, count = (), options.num_processes or 1

    default = "fork" if colab_node and accelerator == "tpu" else "spawn" if platform == "darwin" else "forkserver"
    return Plan(accelerator, options.start_method or default, count, devices, options)


def _gpus(options: Options, present: int) -> tuple[int, ...]:
    if not present:
        raise OptionError("A GPU was asked for, but torch sees none. Use accelerator='cpu' (--cpu) instead.")
    devices = options.devices or tuple(range(present))
    if missing := [device for device in devices if device >= present]:
        raise OptionError(
            f"There is no GPU {phrases.ranges(missing)}. The ids here are {phrases.ranges(range(present))}, "
            "counted within CUDA_VISIBLE_DEVICES. To say how many GPUs instead, give the number of ranks."
        )
    return devices[: options.num_processes]


def _tpu_cores(options: Options, hardware: Hardware, environment: Mapping[str, str]) -> int:
    asked = options.num_processes or (len(options.devices) if options.devices else None)
    if environment.get("COLAB_TPU_ADDR"):
        cores = _COLAB_NODE_CORES
    elif environment.get("PJRT_DEVICE") == "CPU":  # XLA's CPU runtime makes as many devices as it is told to
        return asked or int(environment.get("CPU_NUM_DEVICES", 1))
    elif not (cores := hardware.tpu_cores):
        raise OptionError(
            "A TPU was asked for, but this machine has none. Choose a TPU runtime, "
            "or set PJRT_DEVICE=CPU to try the code on torch_xla's CPU runtime."
        )
    if asked not in (None, 1, cores):
        possible = "1 core" if cores == 1 else f"1 or {cores} cores"
        raise OptionError(f"This TPU can run on {possible}, not {asked}.")
    if options.devices and max(options.devices) >= hardware.tpu_chips:
        chips = phrases.count(hardware.tpu_chips, "local chip")
        raise OptionError(f"There is no TPU chip {max(options.devices)}: this machine has {chips}.")
    return asked or cores
