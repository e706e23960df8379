"""A rank's output as a terminal would show it, keeping only its head and tail."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

_LONGEST_LINE = 10_000
_MOST_OPEN_ROWS = 12
# Colours are not among these: they stay in the text.
_CONTROL = re.compile(r"(\n|\r|\x08|\x1b\[[0-9;?]*[A-Za-ln-z])")
_UNFINISHED_ESCAPE = re.compile(r"\x1b(\[[0-9;?]{0,20})?\Z")


class Line(NamedTuple):
    at: float
    text: str


@dataclass
class _Row:
    at: float
    text: str = ""
    redrawn: bool = False  # as a progress bar is


class Screen:
    def __init__(self, tail_lines: int) -> None:
        self.count = 0  # of finished lines
        self._head_lines = min(500, tail_lines // 3)
        self._head: list[Line] = []
        self._tail: deque[Line] = deque(maxlen=tail_lines)
        self._rows = [_Row(0)]  # those that the cursor can still reach
        self._cursor = 0
        self._overwrite = False
        self._returned = False  # by a carriage return, not by a move to another row
        self._unfinished = ""

    def feed(self, text: str, at: float) -> None:
        text, self._unfinished = self._unfinished + text, ""
        if unfinished := _UNFINISHED_ESCAPE.search(text, max(0, len(text) - 24)):
            text, self._unfinished = text[: unfinished.start()], unfinished[0]
        if len(self._rows) == 1 and "\n" in text and not re.search(r"[\r\x08\x1b]", text):
            first, *whole, text = text.split("\n")
            self._write(first, at)
            self._rows[0].at = self._rows[0].at or at
            self._finish([_line(self._rows[0]), *(Line(at, line[:_LONGEST_LINE]) for line in whole)])
            self._rows, self._overwrite = [_Row(0)], False
        for index, piece in enumerate(_CONTROL.split(text)):
            (self._control if index % 2 else self._write)(piece, at)

    def _write(self, text: str, at: float) -> None:
        if text:
            row = self._rows[self._cursor]
            row.at = row.at if row.text.strip() else at
            row.redrawn = self._returned if self._overwrite else row.redrawn
            row.text = (text if self._overwrite else row.text + text)[:_LONGEST_LINE]
            self._overwrite = False

    def _control(self, code: str, at: float) -> None:
        row = self._rows[self._cursor]
        if code == "\n":
            self._new_line(at)
        elif code == "\r" or code.endswith("G"):
            self._overwrite = self._returned = True
        elif code == "\x08":
            row.text = row.text[:-1]
        elif code.endswith(("A", "F")):
            self._cursor = max(0, self._cursor - int(code[2:-1].strip("?;") or 1))
            self._overwrite, self._returned = True, False
        elif code == "\x1b[2K" or (code.endswith("K") and self._overwrite):
            row.text, row.redrawn = "", True
            self._overwrite = self._returned = True

    def _new_line(self, at: float) -> None:
        row = self._rows[self._cursor]
        row.at = row.at or at
        self._cursor += 1
        if self._cursor == len(self._rows):
            self._rows.append(_Row(0))
        self._overwrite, self._returned = True, False
        # A nested bar moves down and back up, so bars stay open until an ordinary line follows them.
        is_ordinary = row.text.strip() and not row.redrawn
        done = self._cursor if is_ordinary else min(self._cursor, max(0, len(self._rows) - _MOST_OPEN_ROWS))
        self._finish([_line(row) for row in self._rows[:done]])
        del self._rows[:done]
        self._cursor -= done

    def _finish(self, lines: list[Line]) -> None:
        self._head += lines[: max(0, self._head_lines - self.count)]
        self._tail += lines
        self.count += len(lines)

    def close(self) -> None:
        rows, self._rows, self._cursor = self._rows, [_Row(0)], 0
        while rows and not rows[-1].text.strip():
            rows.pop()
        self._finish([_line(row) for row in rows])

    def open_lines(self) -> list[Line]:
        return [_line(row) for row in self._rows if row.text.strip()]

    def lines_from(self, start: int, most: int) -> list[Line]:
        """The finished lines from number `start` on, or the last `most` of them after a line that says so."""
        shown = min(self.count - start, most, len(self._tail))
        lines = list(islice(reversed(self._tail), shown))[::-1]
        return _gap(self.count - start - shown, lines) + lines

    def head_and_tail(self, most: int) -> list[Line]:
        head = self._head[: most // 3]
        return head + self.lines_from(len(head), most - len(head))


def _line(row: _Row) -> Line:
    return Line(row.at, row.text.rstrip(" ") if row.redrawn else row.text)


def _gap(size: int, following: list[Line]) -> list[Line]:
    return (
        [Line(following[0].at, f"... {size:,} lines not shown; last_run().logs(rank) has them all ...")] if size else []
    )
