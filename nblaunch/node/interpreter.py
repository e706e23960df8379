"""How our helper processes are started, and what the server is asked to have ready."""

from __future__ import annotations

import sys
from typing import NamedTuple


class Warmth(NamedTuple):
    """What a rank forked from the server must be able to take for granted."""

    environment: dict[str, str]
    library_path: list[str]
    installed: tuple[object, ...]  # changes when a package is installed or a library reloaded
    libraries: list[str]
    interactive: bool


def command(module: str, library_path: list[str], *arguments: object) -> list[str]:
    # The path is set before the first import, so a `random.py` in the working folder is never seen.
    code = f"import sys; sys.path[:] = {library_path!r}; from {module} import main; main(*{arguments!r})"
    return [sys.executable, "-c", code]
