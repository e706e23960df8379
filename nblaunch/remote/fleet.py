"""One notebook, many machines."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from dataclasses import replace
from typing import Any

import psutil

from nblaunch.errors import LaunchError, OptionError
from nblaunch.events import Placement
from nblaunch.modules import is_library, is_library_path, running_shell, source_of
from nblaunch.planning.network import LOOPBACK, meeting_address
from nblaunch.planning.options import FoldOptions, Options
from nblaunch.planning.places import places_for
from nblaunch.planning.plan import Plan, make_plan
from nblaunch.remote import slurm
from nblaunch.remote.connection import PYTHON_VARIABLE, Connection, ask_all, ssh_command
from nblaunch.remote.messages import Facts, Inventory, Start, Survey
from nblaunch.remote.versions import versions
from nblaunch.run.machines import Machines, Place
from nblaunch.run.supervisors import Team
from nblaunch.shipping.history import libraries_in_use
from nblaunch.shipping.patches import users_modules
from nblaunch.shipping.shipment import Shipment

# Each machine keeps its own.
_MACHINE_VARIABLES = (
    *("PATH", "LD_", "DYLD_", "PYTHONPATH", "PYTHONHOME", "HOME", "TMP", "CONDA", "VIRTUAL_ENV", "SSH_", "SLURM"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_HOME", "TPU_", "GLOO_SOCKET", "NCCL_SOCKET", "TORCHINDUCTOR_CACHE", "JPY_"),
)


class Fleet(Machines):
    def __init__(self, options: Options, namespace: dict[str, Any]) -> None:
        self._connections: list[Connection] = []
        self._allocation: Connection | None = None
        try:
            self._connect(options)
            self._facts: list[Facts] = ask_all(self._connections, _survey(namespace))
            self._plans = [self._plan_on(*each, options) for each in zip(self._connections, self._facts, strict=True)]
            super().__init__(self._placed(0, options.use_port))
            self._refuse_unlike_machines()
        except BaseException:
            self.close()
            raise

    def _connect(self, options: Options) -> None:
        if options.hosts:
            commands = [(host, ssh_command(host)) for host in options.hosts]
        else:
            self._allocation = slurm.request_allocation(options.slurm) if options.slurm else None
            job, nodes = (
                slurm.wait_for_allocation(self._allocation, _say) if self._allocation else slurm.own_allocation()
            )
            commands = [(node, slurm.srun_command(job, node)) for node in slurm.node_names(nodes)]
        for name, command in commands:
            self._connections.append(Connection(name, command))
        for connection in self._connections:
            if (theirs := connection.first_line()) != versions():
                raise LaunchError(
                    f"{connection.name} has {theirs}. Here it is {versions()}, and they must be the same. "
                    f"Set {PYTHON_VARIABLE} to choose the interpreter over there."
                )

    def _plan_on(self, connection: Connection, facts: Facts, options: Options) -> Plan:
        try:
            return make_plan(options, facts.hardware, {**facts.environment, **(options.env or {})}, facts.platform)
        except OptionError as error:
            raise OptionError(f"On {connection.name}: {error}") from None

    def _refuse_unlike_machines(self) -> None:
        if len({(plan.accelerator, plan.backend) for plan in self._plans}) > 1:
            each = "; ".join(f"{each.name}: {plan}" for each, plan in zip(self._connections, self._plans, strict=True))
            raise OptionError(f"The machines can't form one group ({each}). Choose `accelerator` or the count.")
        if self.plan.start_method == "fork":
            raise OptionError("start_method='fork' copies this notebook's process, which other machines can't.")

    def _placed(self, node: int, port: int) -> Plan:
        options, sizes = self._plans[0].options, [plan.num_processes for plan in self._plans]
        address = options.master_addr
        if address == LOOPBACK:
            address = meeting_address([facts.interfaces for facts in self._facts], self._facts[0].ssh_address)
        placement = Placement(sum(sizes), sum(sizes[:node]), node, len(sizes), address, port, hosts_store=node == 0)
        return replace(self._plans[node], placement=placement)

    def get_ready(self, namespace: dict[str, Any]) -> None:
        pass

    def check(self, shipment: Shipment) -> None:
        packages = sorted({str(name).partition(".")[0] for name in shipment.modules if is_library(name)} - {"nblaunch"})
        own = {module.__name__: source_of(module) for module in users_modules(shipment.modules)}
        answers = ask_all(self._connections, Inventory(packages, own))
        if problems := [
            f"On {each.name}, {problem}."
            for each, found in zip(self._connections, answers, strict=True)
            for problem in found
        ]:
            raise LaunchError("\n".join(problems))

    def start_team(self, attempt: int) -> Team:
        if self.plan.accelerator == "tpu" and len(self._plans) > 1:
            raise OptionError("One group can't span the TPUs of several machines. Folds can be spread over them.")
        team = Team()

        def start(node: int, port: int) -> None:
            plan = self._placed(node, port)
            assert plan.placement
            first = plan.placement.first_rank
            team.add(
                self._connections[node].open(Start(plan, attempt, False, sys.argv)),
                range(first, first + plan.num_processes),
            )

        def start_others(port: int) -> None:
            for node in range(1, len(self._plans)):
                start(node, port)

        start(0, self.plan.options.use_port)
        team.when_first_joins = start_others
        return team

    def places(self, options: FoldOptions, fold_count: int) -> list[Place]:
        def start(connection: Connection, plan: Plan, ahead: bool) -> Team | None:
            if connection.is_lost:
                return None
            return Team().add(connection.open(Start(plan, 0, ahead, sys.argv)), range(plan.num_processes))

        by_machine = [
            [
                functools.partial(start, connection, plan)
                for plan in places_for(whole, options, fold_count, facts.hardware, facts.cores)
            ]
            for connection, whole, facts in zip(self._connections, self._plans, self._facts, strict=True)
        ]
        in_turns = (place for turn in itertools.zip_longest(*by_machine) for place in turn if place)
        return list(itertools.islice(in_turns, min(options.num_workers or fold_count, fold_count)))

    def close(self) -> None:
        connections, self._connections = self._connections, []
        for connection in connections:
            connection.hang_up()
        for connection in filter(None, (*connections, self._allocation)):
            connection.close()


def _survey(namespace: dict[str, Any]) -> Survey:
    at_start = psutil.Process().environ()
    set_by_notebook = {
        name: value
        for name, value in os.environ.items()
        if at_start.get(name) != value and not name.startswith(_MACHINE_VARIABLES)
    }
    own_path = [str(entry) for entry in sys.path if not is_library_path(str(entry))]
    return Survey(set_by_notebook, os.getcwd(), own_path, libraries_in_use(namespace), running_shell() is not None)


def _say(text: str) -> None:
    print(f"nblaunch: {text}", flush=True)
