"""Terminal colours as HTML. Everything else in the text is escaped."""

from __future__ import annotations

import html
import re

_STYLE = re.compile(r"\x1b\[([0-9;]*)m")
_OTHER_ESCAPE = re.compile(r"\x1b\][^\x07\x1b]*(\x07|\x1b\\)?|[\x00-\x08\x0b-\x1f]")
# Chosen to read on light and on dark.
_PALETTE = ("#7a7a7a", "#e0454f", "#22994d", "#b58900", "#2f81f7", "#b961d0", "#1a9fae", "#9a9a9a")
_SWITCHES = {
    1: ("font-weight", "bold"),
    2: ("opacity", ".7"),
    3: ("font-style", "italic"),
    4: ("text-decoration", "underline"),
}
_OFF = {
    22: ("font-weight", "opacity"),
    23: ("font-style",),
    24: ("text-decoration",),
    39: ("color",),
    49: ("background",),
}


def to_html(text: str) -> str:
    style: dict[str, str] = {}
    parts = []
    for index, piece in enumerate(_STYLE.split(text)):
        if index % 2:
            _restyle(style, [int(code or 0) for code in piece[:100].split(";")])
        elif piece:
            escaped = html.escape(_OTHER_ESCAPE.sub("", piece))
            css = ";".join(map(":".join, style.items()))
            parts.append(f'<span style="{css}">{escaped}</span>' if style else escaped)
    return "".join(parts)


def _restyle(style: dict[str, str], codes: list[int]) -> None:
    while codes:
        code = codes.pop(0)
        layer = "color" if code // 10 in (3, 9) else "background"
        if code == 0:
            style.clear()
        elif code in _SWITCHES:
            style.update([_SWITCHES[code]])
        elif code in _OFF:
            for name in _OFF[code]:
                style.pop(name, None)
        elif code in (38, 48) and codes:
            size = 4 if codes[0] == 2 else 2
            values, codes = [*codes[1:size], 0, 0, 0], codes[size:]
            style[layer] = "rgb({},{},{})".format(*values) if size == 4 else _indexed(values[0])
        elif code // 10 in (3, 4, 9, 10) and code % 10 < 8:
            style[layer] = _PALETTE[code % 10]


def _indexed(number: int) -> str:
    if number < 16:
        return _PALETTE[number % 8]
    if number >= 232:
        return "rgb({0},{0},{0})".format(8 + 10 * (number - 232))
    levels = ((number - 16) // 36, (number - 16) // 6 % 6, (number - 16) % 6)
    return "rgb({},{},{})".format(*(level and 55 + 40 * level for level in levels))
