"""Rank 0's end of its helpers. Tensors move only after every part has said that it is ready, so none waits in vain."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from nblaunch.channel import Channel
from nblaunch.dividing import messages
from nblaunch.dividing.part import Abandoned
from nblaunch.dividing.wire import Wire
from nblaunch.ranks.context import note


class Gone(BaseException):
    """The helpers are, and every later call runs whole."""


class Team:
    def __init__(self, channels: dict[int, Channel], wire: Wire) -> None:
        self._channels, self.wire, self.size = channels, wire, 1 + len(channels)
        self.finished: dict[int, list[int]] = {rank: [] for rank in channels}  # calls that each is yet to be told of
        self._busy: list[int] = []
        self._answers: dict[int, Any] = {}

    @property
    def is_up(self) -> bool:
        return bool(self._channels)

    def close(self) -> None:
        for channel in self._channels.values():
            channel.finish_sending()
            channel.close()
        self._channels = {}

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        """A conversation that is cut short can't be taken up again."""
        if not self.is_up:
            raise Gone
        try:
            yield
        except (EOFError, OSError, RuntimeError) as error:
            self.close()
            reason = "A helper is gone" if isinstance(error, EOFError) else f"The helpers failed ({str(error)[:200]})"
            note(f"{reason}, so rank 0 goes on alone. No progress is lost.")
            raise Gone from None
        except BaseException:
            self.close()
            raise

    def tell(self, message: object, ranks: list[int] | range | None = None) -> None:
        for rank in self._channels if ranks is None else ranks:
            self._channels[rank].send(message)

    def start(self, rank: int, message: object) -> None:
        """Give it work, which it will answer."""
        self._channels[rank].send(message)
        self._busy.append(rank)

    def gather(self, own: Any) -> Any:
        """From inside rank 0's part: every part's values."""
        with self.talking():
            received = {rank: self._channels[rank].receive() for rank in self._busy}
            shares = {rank: each.values for rank, each in received.items() if isinstance(each, messages.Share)}
            is_whole = not self._answers and [each.shape for each in shares.values()] == [own.shape] * len(received)
            values = np.stack([own, *shares.values()]) if is_whole else None
            self.tell(messages.Share(values) if is_whole else messages.Abandon(), list(shares))
            self._answers.update({rank: each for rank, each in received.items() if rank not in shares})
            self._busy = list(shares)
        if values is None:
            raise Abandoned
        return values

    def answers(self) -> dict[int, Any]:
        """Wait for all that have work. One that still wants to share has got out of step."""
        for rank in self._busy:
            while isinstance(answer := self._channels[rank].receive(), messages.Share):
                self._channels[rank].send(messages.Abandon())
            self._answers[rank] = answer
        answers, self._answers, self._busy = dict(sorted(self._answers.items())), {}, []
        return answers
