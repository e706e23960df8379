"""The exceptions that users see."""

from __future__ import annotations

import errno
import resource
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)
RED, PLAIN = "\x1b[31m", "\x1b[0m"


class _Explained(Exception):
    """The message says it all, so IPython shows it without the launcher's frames."""

    def _render_traceback_(self) -> list[str]:
        return [f"{RED}{type(self).__name__}{PLAIN}: {self}"]


class OptionError(_Explained, ValueError):
    """The launch can't be done as asked. Nothing was started."""


class ShippingError(_Explained):
    """Something that the code reads can't be sent to the ranks. Nothing was started."""


class LaunchError(_Explained, RuntimeError):
    """A run failed.

    `rank` is the rank at fault, if there is one. `results` has a value per rank, None where it gave none.
    """

    def __init__(self, message: str, rank: int | None = None, results: Any = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.results = [] if results is None else results


class PeerLeft(RuntimeError):
    """In a rank: a collective can't complete, because another rank has ended."""


def lack_of_resources(error: BaseException) -> str:
    """What to tell the user, if that is what went wrong."""
    if not isinstance(error, OSError) or error.errno not in (errno.EMFILE, errno.ENFILE):
        return ""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f"The notebook has too many open files to run ranks (the limit is {limit:,}). Close files and loaders that it "
        "no longer needs, or raise the limit with resource.setrlimit(resource.RLIMIT_NOFILE, ...)."
    )


def shown_as(error: E, text: str) -> E:
    """Have IPython show `text` in place of the traceback of `error`."""
    vars(error)["_render_traceback_"] = text.splitlines
    return error


def wrong_call(message: str) -> TypeError:
    return shown_as(TypeError(message), f"{RED}TypeError{PLAIN}: {message}")
