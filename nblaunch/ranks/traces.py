"""Exceptions as text."""

from __future__ import annotations

import traceback

from nblaunch.errors import PeerLeft
from nblaunch.events import Frame, Trace
from nblaunch.modules import is_launcher_file

_MOST_CHARACTERS = 10_000
_MOST_EARLIER = 8


def is_lost_peer(error: BaseException) -> bool:
    """Whether this is only the echo of another rank's end. gloo has no exception class to say so."""
    import torch.distributed as dist

    if isinstance(error, (PeerLeft, dist.DistNetworkError)):
        return True
    signs = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exit")
    return isinstance(error, RuntimeError) and any(sign in text for text in map(str, error.args) for sign in signs)


def trace_of(error: BaseException, depth: int = 0) -> Trace:
    places = ((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
    frames = [Frame(code.co_filename, line or 0, code.co_name) for code, line in places]
    summary = "".join(traceback.format_exception_only(error)).rstrip()
    if len(summary) > _MOST_CHARACTERS:
        half = _MOST_CHARACTERS // 2
        summary = f"{summary[:half]} ... [{len(summary) - 2 * half:,} characters cut] ... {summary[-half:]}"
    earlier = [(relation, trace_of(other, depth + 1)) for relation, other in _related(error) if depth < _MOST_EARLIER]
    return Trace(tuple(frame for frame in frames if not is_launcher_file(frame.filename)), summary, tuple(earlier))


def _related(error: BaseException) -> list[tuple[str, BaseException]]:
    if error.__cause__:
        return [("The above exception was the direct cause of the following exception:", error.__cause__)]
    if error.__context__ and not error.__suppress_context__:
        return [("During handling of the above exception, another exception occurred:", error.__context__)]
    members = getattr(error, "exceptions", ()) if type(error).__name__.endswith("ExceptionGroup") else ()
    return [("The above exception is a member of the following group:", each) for each in members[:3]]
