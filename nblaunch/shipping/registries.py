"""What the notebook registered with a library, for the few libraries that can't do without it."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from nblaunch.modules import is_library
from nblaunch.shipping.placeholders import EFFECT
from nblaunch.shipping.rules.libraries import LOGURU_CORE

# Each is a label, the module to find in the notebook, and the path to a dict.
_TABLES = (
    ("The table of Keras's custom objects", "keras.src.saving.object_registration", "GLOBAL_CUSTOM_OBJECTS"),
    ("The table of Keras's custom names", "keras.src.saving.object_registration", "GLOBAL_CUSTOM_NAMES"),
    ("The table of OmegaConf's resolvers", "omegaconf.basecontainer", "BaseContainer._resolvers"),
    ("The set-up of loguru", "loguru", f"{LOGURU_CORE.partition(':')[2]}.__dict__"),
)
_OF_THE_PROCESS = ("lock", "thread_locals")


class Registration(NamedTuple):
    table: str
    entries: dict[Any, Any]

    def __reduce__(self) -> Any:
        return EFFECT, (_register, self.table, self.entries)


def _register(table: str, entries: dict[Any, Any]) -> None:
    pkgutil.resolve_name(table).update(entries)


def registrations() -> Iterator[tuple[str, Registration]]:
    for label, module, path in (each for each in _TABLES if each[1] in sys.modules):
        table = pkgutil.resolve_name(f"{module}:{path}")
        if entries := {key: value for key, value in table.items() if not _is_there_already(module, key, value)}:
            yield label, Registration(f"{module}:{path}", entries)


def _is_there_already(module: str, key: Any, value: Any) -> bool:
    """Importing the library brings it."""
    if module == "loguru":
        return key in _OF_THE_PROCESS
    if module.startswith("omegaconf"):
        return str(key).startswith("oc.")
    return all(type(each) is str or is_library(each.__module__) for each in (key, value))
