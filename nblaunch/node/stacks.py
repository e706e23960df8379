"""Read the stack dumps that faulthandler writes."""

from __future__ import annotations

import re
import signal

from nblaunch.events import Frame
from nblaunch.modules import is_launcher_file

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_HEADING = re.compile(r"^(?:Stack|(?:Current thread|Thread) 0x([0-9a-f]+)).*$", re.MULTILINE)
_FATAL = {"Segmentation fault": signal.SIGSEGV, "Aborted": signal.SIGABRT, "Bus error": signal.SIGBUS}


def last_stack(dump: str, thread: int | None) -> tuple[Frame, ...]:
    """The frames of the launched code, outermost first."""
    _, *parts = _HEADING.split(dump)
    sections = [
        text for ident, text in zip(parts[::2], parts[1::2], strict=True) if not thread or int(ident, 16) == thread
    ]
    places = reversed(_FRAME.findall(sections[-1])) if sections else ()
    frames = [Frame(_unescape(file), int(line), _unescape(name)) for file, line, name in places]
    entry = max(
        (index for index, frame in enumerate(frames) if frame.function == "_run" and is_launcher_file(frame.filename)),
        default=0,
    )
    return tuple(frame for frame in frames[entry:] if not is_launcher_file(frame.filename))


def fatal_signal(dump: str) -> int | None:
    return next((number for name, number in _FATAL.items() if f"Fatal Python error: {name}" in dump), None)


def _unescape(text: str) -> str:
    return text.encode("ascii").decode("unicode_escape", "replace")
