"""Frames and traces in the manner of IPython: the user's code with its context, libraries in a line."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator
from itertools import groupby

from nblaunch.errors import PLAIN, RED
from nblaunch.events import Frame, Trace
from nblaunch.modules import is_library_path, running_shell

GREEN, CYAN = "\x1b[32m", "\x1b[36m"
_CONTEXT_LINES = 2
_MOST_FRAMES = 40


def without_colour(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def is_users(frame: Frame) -> bool:
    return not is_library_path(frame.filename) and frame.filename != "<string>"


def place(frame: Frame) -> str:
    """`Cell In[3], line 2, in train()`."""
    name_cell = getattr(getattr(running_shell(), "compile", None), "format_code_name", None)
    kind, name = (name_cell and name_cell(frame.filename)) or ("File", frame.filename)
    function = "" if frame.function.startswith("<module") else f", in {CYAN}{frame.function}{PLAIN}()"
    return f"{kind} {GREEN}{name}, line {frame.line}{PLAIN}{function}"


def source_line(frame: Frame) -> str:
    return linecache.getline(frame.filename, frame.line).strip()


def _with_context(frame: Frame) -> Iterator[str]:
    for number in range(max(1, frame.line - _CONTEXT_LINES), frame.line + _CONTEXT_LINES):
        text = linecache.getline(frame.filename, number).rstrip()[:300]
        if number == frame.line:
            yield f"{GREEN}{f'> {number}':->7}{PLAIN} {text}"
        elif text:
            yield f"{number:7} {text}"


def frame_lines(frames: tuple[Frame, ...]) -> Iterator[str]:
    runs = [(frame, len(list(repeats))) for frame, repeats in groupby(frames)]
    for index, (frame, count) in enumerate(runs):
        if _MOST_FRAMES // 2 <= index < len(runs) - _MOST_FRAMES // 2 and not (is_users(frame) and len(runs) < 200):
            if index == _MOST_FRAMES // 2:
                yield "    [... frames left out ...]"
            continue
        yield place(frame) + (f" [{count} times]" if count > 1 else "")
        if is_users(frame):
            yield from (*_with_context(frame), "")
        elif index == len(runs) - 1:
            yield from (f"    {source_line(frame)}", "")


def trace_lines(trace: Trace) -> Iterator[str]:
    for relation, earlier in trace.earlier:
        yield from (*trace_lines(earlier), "", relation, "")
    yield from frame_lines(trace.frames)
    name, colon, message = trace.summary.partition(":")
    yield f"{RED}{name}{PLAIN}{colon}{message}"
