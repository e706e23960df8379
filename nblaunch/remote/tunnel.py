"""Many channels over one pair of byte streams, such as those of ssh or srun. Both ends run the same code."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from nblaunch.channel import Channel
from nblaunch.events import Task
from nblaunch.system import anonymous_file

# Whatever a login prints before this line is skipped.
GREETING = b"nblaunch tunnel 1\n"
SILENCE_VARIABLE = "NBLAUNCH_LINK_TIMEOUT"
_SILENCE_S = 60
_BEAT_S = 1
_CHUNK_BYTES = 2**20
_END = "end of stream"


def link_timeout_s() -> float:
    return float(os.environ.get(SILENCE_VARIABLE, _SILENCE_S))


class Tunnel:
    def __init__(self, reader: IO[bytes], writer: IO[bytes], on_new_stream: Callable[[int], Channel | None]) -> None:
        self._reader, self._writer, self._on_new_stream = reader, writer, on_new_stream
        self._writing = threading.Lock()
        self._inboxes: dict[int, queue.SimpleQueue[Any]] = {}
        self._deliverers: list[threading.Thread] = []
        self._heard_at = time.monotonic()
        self._ended = threading.Event()
        # All the folds on a machine run from one shipment, which crosses once.
        self._shipment_sent: tuple[io.FileIO, int] | None = None
        self._shipment_received: Any = None

    def attach(self, stream: int, channel: Channel) -> None:
        inbox = self._inboxes[stream] = queue.SimpleQueue()
        self._deliverers = [thread for thread in self._deliverers if thread.is_alive()]
        self._deliverers.append(_start(self._deliver, inbox, channel, _start(self._forward, stream, channel)))

    def run(self, silence_s: float, farewell: Callable[[], object] | None = None) -> None:
        """Return when the other end is gone or silent. Each channel then gets `farewell()`, and its end."""
        _start(self._beat)
        _start(self._read)
        while not self._ended.wait(_BEAT_S / 4) and time.monotonic() - self._heard_at < silence_s:
            pass
        for inbox in list(self._inboxes.values()):
            if farewell:
                inbox.put(farewell())
            inbox.put(_END)
        for thread in self._deliverers:
            thread.join(silence_s if farewell else _BEAT_S)

    def _beat(self) -> None:
        while not self._ended.wait(_BEAT_S):
            self._write(None, None)

    def _forward(self, stream: int, channel: Channel) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self._write(stream, channel.receive())
        self._write(stream, _END)

    def _deliver(self, inbox: queue.SimpleQueue[Any], channel: Channel, forwarder: threading.Thread) -> None:
        while (message := inbox.get()) != _END:
            channel.send(message)
            del message  # and so its files
        channel.finish_sending()
        forwarder.join()
        channel.close()

    def _write(self, stream: int | None, message: Any) -> None:
        with self._writing, contextlib.suppress(OSError, ValueError):  # the reader finds out that the link is gone
            body, files = io.BytesIO(), list[io.FileIO]()
            _Pickler(body, files).dump(self._without_repeated_shipment(message))
            sizes = [os.fstat(file.fileno()).st_size for file in files]
            pickle.dump((stream, body.getvalue(), sizes), self._writer)
            for file, size in zip(files, sizes, strict=True):
                self._writer.writelines(
                    os.pread(file.fileno(), _CHUNK_BYTES, at) for at in range(0, size, _CHUNK_BYTES)
                )
            self._writer.flush()

    def _without_repeated_shipment(self, message: Any) -> Any:
        if task := _task_in(message):
            inode, before = os.fstat(task.shipment.file.fileno()).st_ino, self._shipment_sent
            self._shipment_sent = task.shipment.file, inode  # held open, so that the inode stays its own
            if before and before[1] == inode:
                return message[0], task._replace(shipment=None)  # type: ignore[arg-type]
        return message

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._read_message()
        self._ended.set()

    def _read_message(self) -> None:
        stream, body, sizes = pickle.load(self._reader)
        self._heard_at = time.monotonic()
        message = _Unpickler(body, list(map(self._read_file, sizes))).load()
        if task := _task_in(message):
            self._shipment_received = task.shipment or self._shipment_received
            message = message[0], task._replace(shipment=self._shipment_received)
        if stream is not None and stream not in self._inboxes and (channel := self._on_new_stream(stream)):
            self.attach(stream, channel)
        if stream in self._inboxes:
            (self._inboxes.pop(stream) if message == _END else self._inboxes[stream]).put(message)

    def _read_file(self, size: int) -> io.FileIO:
        file = anonymous_file()
        while file.tell() < size:
            if not (chunk := self._reader.read(min(_CHUNK_BYTES, size - file.tell()))):
                raise EOFError
            file.write(chunk)
            self._heard_at = time.monotonic()
        return file


def _task_in(message: Any) -> Task | None:
    return message[1] if type(message) is tuple and isinstance(message[1], Task) else None


def _start(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


class _Pickler(pickle.Pickler):
    def __init__(self, body: io.BytesIO, files: list[io.FileIO]) -> None:
        super().__init__(body, protocol=5)
        self._files = files

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, io.FileIO):
            return None
        self._files.append(value)
        return len(self._files) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, body: bytes, files: list[io.FileIO]) -> None:
        super().__init__(io.BytesIO(body))
        self._files = files

    def persistent_load(self, index: int) -> io.FileIO:
        return self._files[index]
