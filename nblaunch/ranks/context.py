"""Who this rank is. Outside a launch, the answers are those of a world of one."""

from __future__ import annotations

import contextlib
import numbers
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TextIO
from weakref import WeakKeyDictionary

from nblaunch import events

if TYPE_CHECKING:
    import torch

    from nblaunch.ranks.group import DefaultGroup
    from nblaunch.ranks.link import Link


@dataclass
class Context:
    rank: int
    world_size: int
    link: Link
    namespace: dict[str, Any]
    output: TextIO
    device: torch.device
    is_thread: bool  # one of several ranks in its process
    local_rank: int
    independent: bool  # its notebook or command sees only this machine's ranks
    default_group: DefaultGroup | None = None
    spill_folder: str = ""
    waited_for_data_s: float = 0
    has_split: bool = False  # so what it computes is probably a part of the whole
    # A dict for its order, which is the same on every rank.
    prepared_models: WeakKeyDictionary[torch.nn.Module, None] = field(default_factory=WeakKeyDictionary)

    @property
    def reports(self) -> bool:
        """Whether the notebook is to hold what this rank holds."""
        return (self.local_rank if self.independent else self.rank) == 0


# XLA replicas may be threads of one process. Threads that the user starts belong to the first.
_of_thread = threading.local()
_of_process: list[Context] = []


def enter(context: Context) -> None:
    _of_thread.context = context
    _of_process.append(context)


def current() -> Context | None:
    return getattr(_of_thread, "context", _of_process[0] if _of_process else None)


@contextlib.contextmanager
def acting_as(context: Context | None) -> Iterator[None]:
    """For a helper thread that works for one particular replica."""
    before, _of_thread.context = current(), context
    try:
        yield
    finally:
        _of_thread.context = before


def rank() -> int:
    """This rank's number, from 0."""
    return context.rank if (context := current()) else 0


def local_rank() -> int:
    """This rank's number on its machine."""
    return context.local_rank if (context := current()) else 0


def world_size() -> int:
    """The number of ranks."""
    return context.world_size if (context := current()) else 1


def device() -> torch.device:
    """This rank's device. Outside a launch it is the current GPU, or else the CPU."""
    if context := current():
        return context.device
    import torch

    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def log(*positional: Any, step: float | None = None, **metrics: Any) -> None:
    """Record numbers for the live curves and for `run.metrics`: `log(loss=loss)`, or `log({"train/loss": loss})`.

    `step` may also come first. Left out, it counts up by itself.
    """
    if len(positional) == 1 and isinstance(positional[0], Mapping):
        metrics = {**{str(name): value for name, value in positional[0].items()}, **metrics}
        step = metrics.pop("step", step)
    elif positional:
        if len(positional) > 1 or step is not None or not metrics:
            raise TypeError("log() takes its numbers by name, as in log(loss=loss).")
        (step,) = positional
    if "rank" in metrics:
        raise TypeError("log() records the rank itself. Give that metric another name.")
    values = {name: _plain(name, value) for name, value in metrics.items()}
    at = None if step is None else _plain("step", step)
    if isinstance(at, str):
        raise TypeError(f"log() needs a number for `step`, not {at!r}.")
    if context := current():
        context.link.tell(events.Logged(at, values))


def _plain(name: str, value: Any) -> Any:
    try:
        value = value.item() if hasattr(value, "item") else value
    except (ValueError, RuntimeError):
        raise TypeError(f"log() needs one number for `{name}`, not shape {tuple(value.shape)}.") from None
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if not isinstance(value, (str, type(None))):
        raise TypeError(f"log() needs a number for `{name}`, not a {type(value).__name__}.")
    return value and str(value)


def note(text: str) -> None:
    if context := current():
        context.link.tell(events.Noted(text))
