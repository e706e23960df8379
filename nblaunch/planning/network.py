"""This machine's addresses. Nothing here sends a packet."""

from __future__ import annotations

import ipaddress
import socket
import sys
from collections.abc import Sequence

import psutil

LOOPBACK = "127.0.0.1"


def interfaces() -> dict[str, str]:
    """By `address/prefix`, the name of each IPv4 interface other than loopback."""
    return {
        str(ipaddress.ip_interface(f"{each.address}/{each.netmask or 32}")): name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and not each.address.startswith("127.")
    }


def interface_towards(address: str) -> str:
    """gloo would go by the host name, which often resolves to loopback."""
    if address.startswith("127."):
        return "lo0" if sys.platform == "darwin" else "lo"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        own = probe.getsockname()[0]
    return next(name for each, name in interfaces().items() if each.partition("/")[0] == own)


def meeting_address(machines: Sequence[Sequence[str]], preferred: str | None) -> str:
    """An address of the first machine on a network that the others share, where there is one."""
    first, *others = [[ipaddress.ip_interface(each) for each in machine] for machine in machines]
    if not others:
        return LOOPBACK
    # One that another machine has too, like Docker's bridge, would lead that machine to itself.
    distinct = [mine for mine in first if not any(mine in theirs for theirs in others)] or first
    shared = [mine for mine in distinct if all(any(each.ip in mine.network for each in theirs) for theirs in others)]
    candidates = [str(each.ip) for each in shared or distinct]
    return preferred if preferred and preferred in candidates else next(iter(candidates), LOOPBACK)
