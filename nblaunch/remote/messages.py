"""What the notebook asks of a relay. Each is the first message on a stream of its own."""

from __future__ import annotations

from typing import NamedTuple

from nblaunch.planning.hardware import Hardware
from nblaunch.planning.plan import Plan


class Survey(NamedTuple):
    """Take on the notebook's surroundings. Answered with `Facts`."""

    variables: dict[str, str]
    folder: str
    import_path: list[str]
    libraries: list[str]
    interactive: bool


class Facts(NamedTuple):
    hardware: Hardware
    cores: int
    interfaces: list[str]
    ssh_address: str | None
    environment: dict[str, str]  # only what a plan depends on
    platform: str


class Inventory(NamedTuple):
    """Answered with a list of what is missing or different."""

    packages: list[str]
    own_modules: dict[str, str]  # name and source


class Start(NamedTuple):
    """The stream then leads to the group's supervisor."""

    plan: Plan
    attempt: int
    ahead: bool
    arguments: list[str]
