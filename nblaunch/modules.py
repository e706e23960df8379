"""Which code is an installed library, and which is the user's own."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_launcher_file(path: str) -> bool:
    return path.startswith(_PACKAGE)


@functools.cache
def is_library_path(path: str) -> bool:
    if path.startswith((_STANDARD_LIBRARY, _PACKAGE, "<frozen ")):
        return True
    if not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep)):
        return True
    return any(f"{path}{os.sep}".startswith(f"{entry}{os.sep}") for entry in sys.path if _is_install_target(entry))


@functools.cache
def _is_install_target(folder: str) -> bool:
    """Whether `pip install --target` filled this folder."""
    return os.path.isabs(folder) and any(Path(folder).glob("*.dist-info")) and not os.path.samefile(folder, ".")


def file_of(module: object) -> str | None:
    # Through the dict, because lazy modules import things when asked for an attribute.
    path = object.__getattribute__(module, "__dict__").get("__file__") if isinstance(module, ModuleType) else None
    return path if isinstance(path, str) and path.startswith(os.sep) else None


def is_users_own(name: str) -> bool:
    path = file_of(sys.modules.get(name))
    return name != "__main__" and path is not None and not is_library_path(path)


def is_library(name: str) -> bool:
    path = file_of(sys.modules.get(name))
    return name != "__main__" and path is not None and is_library_path(path)


def users_module_names() -> list[str]:
    return _users_module_names(len(sys.modules), next(reversed(sys.modules)))


def users_module_files() -> dict[str, str | None]:
    return {name: file_of(sys.modules.get(name)) for name in users_module_names()}


@functools.lru_cache(maxsize=1)
def _users_module_names(*_what_an_import_changes: object) -> list[str]:
    return [name for name in list(sys.modules) if is_users_own(name)]


def running_shell() -> Any:
    """IPython's shell, or None in a plain script, which never pays for importing IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def notebook_sources() -> list[str]:
    """The code of every cell that has run, or of the script."""
    if shell := running_shell():
        return list(shell.history_manager.input_hist_parsed)
    return [source_of(sys.modules["__main__"])]


def source_of(module: object) -> str:
    path = file_of(module) or ""
    linecache.checkcache(path)
    return "".join(linecache.getlines(path)) if path.endswith(".py") else ""
