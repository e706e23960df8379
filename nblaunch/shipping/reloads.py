"""Which version of the user's own modules the notebook has, and bringing kept ranks to the same."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import Any, NamedTuple

from nblaunch.modules import file_of, running_shell, users_module_names


class Version(NamedTuple):
    spec: object  # a reload makes a new one
    changed_at: float  # its file's time
    in_place: bool = False  # %autoreload also updates the functions and instances that exist


_loaded: dict[str, Version] = {}
_earlier_definitions: dict[Any, Any] = {}


def loaded_versions() -> dict[str, Version]:
    """A file is taken to be as it was when this was first called after its import."""
    autoreload: Any = running_shell() and running_shell().magics_manager.registry.get("AutoreloadMagics")
    autoreloaded = autoreload._reloader.modules_mtimes if autoreload else {}
    for name in users_module_names():
        with contextlib.suppress(KeyError, OSError):
            spec, known = sys.modules[name].__spec__, _loaded.get(name)
            if known and autoreloaded.get(name, 0) > known.changed_at and autoreload._reloader.enabled:
                _loaded[name] = Version(spec, autoreloaded[name], in_place=True)
            elif not known or known.spec is not spec:
                _loaded[name] = Version(spec, os.stat(file_of(sys.modules[name]) or "").st_mtime)
    return {name: _loaded[name] for name in users_module_names() if name in _loaded}  # in the order of their loading


def edited_files(versions: dict[str, Version]) -> list[str]:
    edited = []
    for name, version in versions.items():
        with contextlib.suppress(OSError):
            if os.stat(path := file_of(sys.modules.get(name)) or "").st_mtime != version.changed_at:
                edited.append(os.path.basename(path))
    return edited


def reloaded_between(before: dict[str, Version], now: dict[str, Version]) -> dict[str, bool]:
    """By name, whether it was in place."""
    return {name: version.in_place for name, version in now.items() if name in before and version is not before[name]}


def reload_like_the_notebook(reloaded: dict[str, bool]) -> None:
    for name in filter(sys.modules.__contains__, reloaded):
        try:
            if reloaded[name]:
                from IPython.extensions.autoreload import superreload

                superreload(sys.modules[name], old_objects=_earlier_definitions)
            else:
                importlib.reload(sys.modules[name])
        except Exception as error:  # it failed in the notebook too, and must not cost the ranks
            print(f"{name} couldn't be reloaded ({type(error).__name__}: {error}).", file=sys.stderr)
