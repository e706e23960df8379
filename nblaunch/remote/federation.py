"""One command or notebook for each machine. They meet on a store that the first one hosts."""

from __future__ import annotations

import contextlib
import datetime
import json
import secrets
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from nblaunch import phrases
from nblaunch.errors import LaunchError, OptionError
from nblaunch.events import Placement
from nblaunch.node.store import listen, serve_store
from nblaunch.planning import network
from nblaunch.planning.options import Options
from nblaunch.planning.plan import Plan
from nblaunch.remote.watch import POLL_S, Watch
from nblaunch.run.machines import Machines
from nblaunch.run.session import Shared
from nblaunch.run.state import RunState

_DEFAULT_PORT = 29500
_JOIN_TIMEOUT_S = 600


class Federation(Machines):
    def __init__(self, plan: Plan) -> None:
        options = self._options = plan.options
        if plan.accelerator == "tpu":
            raise OptionError("One group can't span the TPUs of several machines.")
        settings = options.rdzv_conf or {}
        self._timeout_s = float(settings.get("join_timeout", settings.get("timeout", _JOIN_TIMEOUT_S)))
        self._deadline = time.monotonic() + self._timeout_s
        self._store: dist.Store | None = None
        self._is_host = False
        try:
            super().__init__(replace(plan, placement=self._meet(plan)))
        except BaseException:
            self.close()
            raise

    def _meet(self, plan: Plan) -> Placement:
        options = self._options
        store, address, port = self._by_folder(Path(options.rdzv_dir)) if options.rdzv_dir else self._by_address()
        self._store = store
        is_numbered = options.rdzv_backend == "static" or options.rdzv_dir
        self._node = 0 if self._is_host else options.node_rank if is_numbered else store.add("arrivals", 1)
        if self._node >= options.num_nodes or store.add(f"claimed/{self._node}", 1) > 1:
            raise LaunchError(f"Another command has already joined as node {min(self._node, options.num_nodes - 1)}.")
        store.set(f"node/{self._node}", json.dumps([plan.num_processes, address, plan.backend, options.num_nodes]))
        keys = [f"node/{node}" for node in range(options.num_nodes)]
        with self._losing_the_store_as("Node 0 went away before every node had come."):
            while not store.check(keys):
                if store.check(["failure"]):
                    raise LaunchError(store.get("failure").decode())
                self._pause([node for node, key in enumerate(keys) if not store.check([key])])
            sizes, addresses, *settings = zip(*(json.loads(store.get(key)) for key in keys), strict=True)
        if any(len(set(each)) > 1 for each in settings):
            raise LaunchError(
                f"The nodes disagree: their back ends are {settings[0]}, and their node counts {settings[1]}."
            )
        # A node on the first one's machine may have come by loopback, which others couldn't reach it at.
        if address.startswith("127."):
            address = next((each for each in addresses if not each.startswith("127.")), address)
        return Placement(sum(sizes), sum(sizes[: self._node]), self._node, len(sizes), address, port, False, True)

    def _by_address(self) -> tuple[dist.Store, str, int]:
        options = self._options
        host, port = _endpoint(options)
        try:
            address = socket.gethostbyname(host)
        except OSError as error:
            raise OptionError(f"The address {host!r} can't be resolved: {error.strerror}.") from None
        if options.node_rank == 0:
            # Debian gives a machine's own name a loopback address, where the others wouldn't find it.
            own_name = address.startswith("127.") and host not in (address, "localhost")
            with contextlib.suppress(*([OptionError] if options.rdzv_backend == "c10d" else [])):
                return self._host("0.0.0.0" if own_name else address, port, options.rdzv_id), address, port
        while not (store := _join(address, port, options.rdzv_id)):
            self._pause([0])
        return store, address, port

    def _by_folder(self, folder: Path) -> tuple[dist.Store, str, int]:
        """An earlier job's card names a store that is gone, or one with another token."""
        card = folder / f"{self._options.rdzv_id.replace('/', '_')}.json"
        if self._options.node_rank == 0:
            token = secrets.token_hex(16)
            store = self._host("0.0.0.0", self._options.use_port, token)
            addresses = [each.partition("/")[0] for each in network.interfaces()]
            folder.mkdir(parents=True, exist_ok=True)
            partial = card.with_suffix(f".{token}")
            partial.write_text(json.dumps([socket.gethostname(), addresses, self._port, token]))
            partial.replace(card)
            return store, network.LOOPBACK, self._port
        while True:
            with contextlib.suppress(OSError, ValueError):
                hostname, addresses, port, token = json.loads(card.read_text())
                for address in [network.LOOPBACK] if hostname == socket.gethostname() else addresses:
                    if joined := _join(address, port, token):
                        return joined, address, port
            self._pause([0])

    def _host(self, address: str, port: int, token: str) -> dist.Store:
        listener = listen(address, port)
        self._port, self._is_host = listener.getsockname()[1], True
        store = dist.PrefixStore(f"job/{token}", serve_store(listener))
        store.set("open", "")
        return store

    def _pause(self, missing: list[int]) -> None:
        if missing and time.monotonic() > self._deadline:
            message = f"{phrases.ranks(missing, 'node')} didn't come within {self._timeout_s:g} s."
            if self._store:
                self._store.set("failure", message)
                time.sleep(4 * POLL_S if self._is_host else 0)  # for those that did come to read it
            raise LaunchError(message)
        time.sleep(POLL_S)

    @contextlib.contextmanager
    def _losing_the_store_as(self, message: str) -> Iterator[None]:
        try:
            yield
        except dist.DistError:
            raise LaunchError(message) from None

    @contextlib.contextmanager
    def attending(self, state: RunState, shared: Shared) -> Iterator[None]:
        assert self.plan.placement and self._store
        first = self.plan.placement.first_rank
        state.leave_to_other_commands(range(first, first + self.plan.num_processes))
        watch = Watch(self._store, self._node, self._options.num_nodes, state, shared, self._options.timeout)
        try:
            yield
        finally:
            watch.finish()
            self.close()

    def close(self) -> None:
        self._store = None


def _endpoint(options: Options) -> tuple[str, int]:
    host, _, port = (options.rdzv_endpoint or options.master_addr).partition(":")
    if port and not port.isdecimal():
        raise OptionError(f"rdzv_endpoint must be HOST:PORT, not {options.rdzv_endpoint!r}.")
    return host, int(port or options.use_port or _DEFAULT_PORT)


def _join(address: str, port: int, token: str) -> dist.Store | None:
    # Probed first: the store's own retries print warnings, and can't be interrupted.
    with contextlib.suppress(OSError, dist.DistError):
        socket.create_connection((address, port), timeout=1).close()
        store = dist.PrefixStore(f"job/{token}", dist.TCPStore(address, port, timeout=datetime.timedelta(seconds=10)))
        return store if store.check(["open"]) else None
    return None
