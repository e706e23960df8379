"""Slurm: the allocation that we are in, getting one, and running on its nodes."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from nblaunch.errors import OptionError
from nblaunch.remote.connection import Connection, relay_command
from nblaunch.remote.tunnel import GREETING

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, or salloc's own shell


def node_names(node_list: str) -> list[str]:
    try:
        return subprocess.run(
            ["scontrol", "show", "hostnames", node_list], capture_output=True, text=True, check=True
        ).stdout.split()
    except (OSError, subprocess.CalledProcessError) as error:
        raise OptionError(f"Slurm's nodes {node_list} couldn't be listed: {error}") from None


def own_allocation() -> tuple[str, str]:
    """The job's id and node list."""
    if "SLURM_JOB_ID" not in os.environ:
        raise OptionError("This isn't running in a Slurm allocation. To get one, give options: slurm='--nodes=2'.")
    return os.environ["SLURM_JOB_ID"], os.environ["SLURM_JOB_NODELIST"]


def request_allocation(options: tuple[str, ...]) -> Connection:
    """salloc holds it for as long as its command runs, and `cat` runs until the bridge lets go."""
    script = f'echo {GREETING.decode().strip()}; echo "$SLURM_JOB_ID $SLURM_JOB_NODELIST"; exec cat'
    return Connection("Slurm", ["salloc", "--job-name=nblaunch", *options, "sh", "-c", script], is_tunnel=False)


def wait_for_allocation(holder: Connection, say: Callable[[str], None]) -> tuple[str, str]:
    said = ""
    while not holder.has_spoken(1):
        if (latest := holder.last_words().rpartition("\n")[2]) != said:
            say(said := latest)
    job, _, nodes = holder.first_line().partition(" ")
    return job, nodes


def srun_command(job: str, node: str) -> list[str]:
    # Without --unbuffered messages stall, a label would corrupt them, and --overlap lets steps share a node.
    flags = [
        "--nodes=1",
        "--ntasks=1",
        f"--nodelist={node}",
        "--overlap",
        "--unbuffered",
        "--cpu-bind=none",
        "--export=ALL",
    ]
    return [
        "env",
        "-u",
        "SLURM_LABELIO",
        "-u",
        "SLURM_NTASKS_PER_NODE",
        "srun",
        f"--jobid={job}",
        *flags,
        *relay_command(),
    ]


def step_options(environment: Mapping[str, str]) -> dict[str, Any] | None:
    """For a command that srun started on every node: the options that join them."""
    if int(environment.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP)) >= _FIRST_SPECIAL_STEP:
        return None
    nodes = node_names(environment["SLURM_STEP_NODELIST"])
    if int(environment["SLURM_STEP_NUM_TASKS"]) != len(nodes):
        raise OptionError("Start one command on each node, with srun --ntasks-per-node=1. It starts the ranks.")
    job, step = int(environment["SLURM_JOB_ID"]), int(environment["SLURM_STEP_ID"])
    return {
        "num_nodes": len(nodes),
        "node_rank": int(environment["SLURM_NODEID"]),
        "master_addr": nodes[0],
        "use_port": 20000 + (job * 7 + step) % 10000,
        "rdzv_id": f"{job}.{step}",
    }
