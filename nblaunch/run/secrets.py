"""Keep the values passed by `env=` out of everything that is shown or stored."""

from __future__ import annotations

import re
from collections.abc import Mapping

# Shorter values, such as "1" or "true", are no secret, and hiding them would garble the output.
_SHORTEST = 8


class Secrets:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self._names = {value: name for name, value in variables.items() if len(value) >= _SHORTEST}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._names, key=len, reverse=True))))
        self._held_back: dict[str, str] = {}

    def hide(self, text: str) -> str:
        return self._pattern.sub(lambda match: f"${self._names[match[0]]}", text) if self._names else text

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
