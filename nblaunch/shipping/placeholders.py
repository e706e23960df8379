"""Objects that stand in for others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


class Supplied:
    """Pickles as its name, for which the reader supplies its own object."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> str:
        return self._name

    def __call__(self, *_: object) -> NoReturn:
        raise TypeError("Only the reader's own object can be called.")


MEMORY = Supplied("MEMORY")
NAMESPACE = Supplied("NAMESPACE")
EFFECT = Supplied("EFFECT")  # calls its first argument with the others, unless the reader only wants the values
DEFINED = Supplied("DEFINED")  # where the reader finds the functions and classes that both sides made


class Step:
    """Pickled as whatever `reduce` gives when its turn comes."""

    def __init__(self, reduce: Callable[[], Any]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> Any:
        return self._reduce()


class Refusal(Exception):
    """Raised by a rule for an object that must not travel. The message is the way out."""


class Unreturned:
    """In the notebook, where a value would be that couldn't come back. Using it fails, and says why."""

    def __init__(self, description: str, parts: dict[str, Any] | None = None, text: str = "") -> None:
        vars(self).update(parts or {}, _description=description, _text=text)

    def __repr__(self) -> str:
        return str(vars(self).get("_text") or f"<{self._description}, left in the ranks>")

    def __getattr__(self, name: str) -> NoReturn:
        description = vars(self).get("_description")
        raise AttributeError(f"This was {description}, which couldn't come back from the ranks. It has no {name!r}.")

    def __bool__(self) -> NoReturn:
        raise TypeError(f"This was {self._description}, which couldn't come back from the ranks.")


def is_empty_stand_in(value: object) -> bool:
    return type(value) is Unreturned and vars(value).keys() == {"_description", "_text"}


def describe(value: object) -> str:
    """`a threading.Lock`."""
    cls = type(value)
    name = cls.__name__ if cls.__module__ in ("builtins", "__main__") else f"{cls.__module__}.{cls.__name__}"
    name = {"_thread.lock": "threading.Lock", "_thread.RLock": "threading.RLock"}.get(name, name)
    return f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"
