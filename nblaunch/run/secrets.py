"""Keep the values passed by `env=` out of everything that is shown or stored."""

from __future__ import annotations

import re
from collections.abc import Mapping

# Hiding a value such as "1" or "true" would garble the output, so a short one must be named like a secret.
_SHORTEST = 8
_SHORTEST_IF_NAMED = 3
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|KEY|PASS|PASSWORD|PASSWD|PWD|PIN|CREDENTIALS?)(_|$)", re.IGNORECASE)


def _is_secret(name: str, value: str) -> bool:
    is_switch = value.lower() in ("true", "false", "yes", "off")
    return len(value) >= (_SHORTEST_IF_NAMED if _SECRET_NAME.search(name) and not is_switch else _SHORTEST)


class Secrets:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self._names = {value: name for name, value in variables.items() if _is_secret(name, value)}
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
