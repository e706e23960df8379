"""Keep the values passed by `env=` out of everything that is shown or stored."""

from __future__ import annotations

import contextlib
import html
import json
import re
import traceback
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import quote

from nblaunch.events import Frame
from nblaunch.shipping.placeholders import Unreturned, describe

T = TypeVar("T")

# Hiding a value such as "1" or "true" would garble the output, so a short one must be named like a secret.
_SHORTEST = 8
_SHORTEST_IF_NAMED = 3
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|KEY|PASS|PASSWORD|PASSWD|PWD|PIN|CREDENTIALS?)(_|$)", re.IGNORECASE)


def _is_secret(name: str, value: str) -> bool:
    is_switch = value.lower() in ("true", "false", "yes", "off")
    return len(value) >= (_SHORTEST_IF_NAMED if _SECRET_NAME.search(name) and not is_switch else _SHORTEST)


def _spellings(value: str) -> set[str]:
    return {value, repr(value)[1:-1], json.dumps(value)[1:-1], html.escape(value), quote(value, "", errors="replace")}


class Secrets:
    def __init__(self, variables: Mapping[str, str]) -> None:
        secrets = {name: value for name, value in variables.items() if _is_secret(name, value)}
        self._names = {spelling: name for name, value in secrets.items() for spelling in _spellings(value)}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._names, key=len, reverse=True))))
        self._held_back: dict[str, str] = {}

    def hide(self, value: T) -> T:
        """In text, and at any depth in events and plain containers."""
        return self._hidden(value) if self._names else value

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(lambda match: f"${self._names[match[0]]}", value)
        if type(value) is Frame:  # its file must be found; the lines are masked once they are text
            return value
        if type(value) is bytes:
            return self._hidden(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        if type(value) is dict:
            return {self._hidden(key): self._hidden(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._hidden, value))
        return value._make(map(self._hidden, value)) if isinstance(value, tuple) and hasattr(value, "_make") else value

    def _shows(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def hide_in_value(self, value: Any) -> Any:
        """For a cell's value, which the notebook is about to display."""
        with contextlib.suppress(Exception):  # its own display will fail too
            if self._names and self._shows(text := repr(value)):
                hidden = self._hidden(value)
                return Unreturned(describe(value), text=self._hidden(text)) if self._shows(repr(hidden)) else hidden
        return value

    def hide_in_error(self, error: BaseException | None) -> BaseException | None:
        """It is the notebook's own copy, and is changed in place. One that would still show a secret is dropped."""
        if error is None or not self._names:
            return error
        with contextlib.suppress(Exception):
            error.args = self._hidden(error.args)
            vars(error).update(self._hidden(vars(error)))
            for name in ("filename", "filename2", "strerror") if isinstance(error, OSError) else ():
                if getattr(error, name):
                    setattr(error, name, self._hidden(getattr(error, name)))
            if not self._shows("".join([repr(error), *traceback.format_exception(error)])):
                return error
        return None

    def hide_in_stream(self, stream: str, text: str, final: bool) -> str:
        """An ending that might be the start of a secret waits for what follows."""
        if not self._names:
            return text
        text = self.hide(self._held_back.pop(stream, "") + text)
        starts = (size for value in self._names for size in range(1, len(value)) if text.endswith(value[:size]))
        cut = len(text) - (0 if final else max(starts, default=0))
        if text[cut:]:
            self._held_back[stream] = text[cut:]
        return text[:cut]
