"""torch's TCPStore, listening only where it has to."""

from __future__ import annotations

import socket

import torch.distributed as dist

from nblaunch.errors import OptionError


def listen(address: str, port: int) -> socket.socket:
    # Left to itself, TCPStore would listen on every interface.
    try:
        return socket.create_server((address, port), backlog=1024)
    except OSError as error:
        advice = " Choose another port, or leave use_port out." if port else ""
        raise OptionError(f"Can't listen on {address}:{port} ({error.strerror}).{advice}") from None


def serve_store(listener: socket.socket) -> dist.TCPStore:
    address, port = listener.getsockname()
    host = "127.0.0.1" if address == "0.0.0.0" else address
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
