"""A rank in a launch that runs once: rank 0 is a world of one, and the others are its helpers."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch.utils.data import dataloader

from nblaunch import events
from nblaunch.channel import Channel
from nblaunch.dividing.divider import Divider
from nblaunch.dividing.helper import Helper
from nblaunch.dividing.team import Team
from nblaunch.dividing.wire import Wire
from nblaunch.errors import PeerLeft
from nblaunch.ranks.context import Context
from nblaunch.system import keep_freed_memory

_TORCHRUN_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_(RUN_ID|USE_AGENT_STORE)"
)


class Once:
    def __init__(self, context: Context, division: events.Division) -> None:
        assert context.default_group
        self._context, self._division, self.is_helper = context, division, context.rank > 0
        self._near, channels = self._connect()
        self._wire = Wire(*context.default_group.hide(), context.device)
        self._team = Team(channels, self._wire)
        if context.device.type == "cpu":
            keep_freed_memory()
        context.rank, context.local_rank, context.world_size = 0, 0, 1
        for name in list(filter(_TORCHRUN_VARIABLES.fullmatch, os.environ)):
            del os.environ[name]

    def _connect(self) -> tuple[Channel, dict[int, Channel]]:
        """Each rank hands the others one end of a channel, and rank 0 keeps those."""
        near, far = Channel.pair()
        try:
            ends: list[Channel] = self._context.link.ask(events.Meeting("divide", far))
        except PeerLeft:
            ends = []
        kept = {} if self.is_helper else dict(list(enumerate(ends))[1:])
        for end in {far, *ends} - set(kept.values()):
            end.close()
        return near, kept

    def help(self) -> None:
        with contextlib.suppress(RuntimeError):  # rank 0 left in the middle of a transfer
            Helper(self._near, self._wire).serve()

    def close(self) -> None:
        self._team.close()
        self._near.close()

    @contextlib.contextmanager
    def dividing(self) -> Iterator[None]:
        divider = Divider(self._context, self._team, self._division)
        with divider.installed(), _timing_loaders(self._context):
            yield


@contextlib.contextmanager
def _timing_loaders(context: Context) -> Iterator[None]:
    iterator: Any = dataloader._BaseDataLoaderIter
    plain = iterator.__next__

    def timed(batches: Any) -> Any:
        started_at = time.monotonic()
        try:
            return plain(batches)
        finally:
            context.waited_for_data_s += time.monotonic() - started_at

    with mock.patch.object(iterator, "__next__", timed):
        yield
