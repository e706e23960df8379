"""Messages between our own processes, over inherited sockets. A message may hold open files and channels."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import pickle
import select
import socket
import struct
import threading
import weakref
from typing import Any

from nblaunch.system import anonymous_file

_HEADER = struct.Struct("!I")
_MOST_DESCRIPTORS = 250
# Larger messages go by file, so that a sender never blocks on a peer that has stopped reading.
_MOST_INLINE_BYTES = 4096

_open_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


class Channel:
    """One end of a connection. Any thread may send; one thread at a time may receive."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)  # whatever socket.setdefaulttimeout() the notebook chose
        self._sending = threading.Lock()
        _open_channels.add(self)

    @staticmethod
    def pair() -> tuple[Channel, Channel]:
        near, far = socket.socketpair()
        return Channel(near.detach()), Channel(far.detach())

    @property
    def closed(self) -> bool:
        return self.fileno() < 0

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def finish_sending(self) -> None:
        """The peer sees the end, and can still answer."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def detach(self) -> int:
        """Give up the descriptor. Only then does it stay open in a fork."""
        return self._socket.detach()

    def readable(self, timeout_s: float | None = 0) -> bool:
        return self._poll(select.POLLIN, timeout_s)

    def writable(self) -> bool:
        return self._poll(select.POLLOUT, 0)

    def _poll(self, event: int, timeout_s: float | None) -> bool:
        poll = select.poll()
        poll.register(self, event)
        return bool(poll.poll(None if timeout_s is None else timeout_s * 1000))

    def send(self, message: object) -> None:
        """Send to the peer. If it is gone the message is dropped: `receive` is where that shows."""
        body = io.BytesIO()
        pickler = _Pickler(body)
        pickler.dump(message)
        if body.tell() <= _MOST_INLINE_BYTES:
            self._write(body.getvalue(), pickler.descriptors)
            return
        with io.BufferedRandom(anonymous_file()) as spill:
            spill.write(body.getbuffer())
            spill.seek(0)
            self._write(b"", [*pickler.descriptors, spill.fileno()])

    def receive(self) -> Any:
        """The next message, or EOFError once the peer is gone."""
        try:
            header, descriptors, flags, _ = socket.recv_fds(self._socket, _HEADER.size, _MOST_DESCRIPTORS)
            if not header:
                raise EOFError
            (length,) = _HEADER.unpack(header)
            body = self._socket.recv(length, socket.MSG_WAITALL) if length else b""
        except ConnectionError:
            raise EOFError from None
        if flags & socket.MSG_CTRUNC:  # the system dropped those that didn't fit
            for descriptor in descriptors:
                os.close(descriptor)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not length:
            with open(descriptors.pop(), "rb") as spill:
                body = spill.read()
        return _Unpickler(body, descriptors).load()

    def _write(self, body: bytes, descriptors: list[int]) -> None:
        frame = _HEADER.pack(len(body)) + body
        try:
            with self._sending:
                sent = socket.send_fds(self._socket, [frame], descriptors)
                if sent < len(frame):
                    self._socket.sendall(frame[sent:])
        except ConnectionError:
            pass


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.descriptors: list[int] = []

    def persistent_id(self, obj: object) -> tuple[int, str | None] | None:
        if not isinstance(obj, (io.FileIO, Channel)):
            return None
        self.descriptors.append(obj.fileno())
        return len(self.descriptors) - 1, obj.mode if isinstance(obj, io.FileIO) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, body: bytes, descriptors: list[int]) -> None:
        super().__init__(io.BytesIO(body))
        self._descriptors = descriptors

    def persistent_load(self, pid: tuple[int, str | None]) -> io.FileIO | Channel:
        index, mode = pid
        descriptor = self._descriptors[index]
        os.set_inheritable(descriptor, False)
        return io.FileIO(descriptor, mode) if mode else Channel(descriptor)


def _close_inherited() -> None:
    # End-of-file is how a death is noticed, so no forked loader worker may hold a channel open.
    for channel in list(_open_channels):
        channel.close()


os.register_at_fork(after_in_child=_close_inherited)
