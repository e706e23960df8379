"""What the notebook and the ranks say to each other. Supervisors pass it on as `(rank, message)`."""

from __future__ import annotations

import io
import signal
from typing import Any, NamedTuple


class Parcel(NamedTuple):
    """Pickled values and their array memory, in one file that only the shipping package reads."""

    file: io.FileIO
    index_offset: int
    size: int


class Frame(NamedTuple):
    filename: str
    line: int
    function: str


class Trace(NamedTuple):
    """An exception as text, which arrives even when the exception itself can't."""

    frames: tuple[Frame, ...]
    summary: str
    earlier: tuple[tuple[str, Trace], ...] = ()  # causes and group members, each with how it is related


# From the notebook


class Placement(NamedTuple):
    """Where one machine's ranks stand among those of all machines."""

    world_size: int
    first_rank: int = 0
    node_rank: int = 0
    node_count: int = 1
    address: str = "127.0.0.1"  # of the store
    port: int = 0  # 0 for any that is free
    hosts_store: bool = True
    independent: bool = False  # each machine was started by a command or notebook of its own


class Group(NamedTuple):
    """The ranks to start. It is a supervisor's first message."""

    size: int
    accelerator: str
    backend: str
    start_method: str
    gpu_count: int
    threads: int
    placement: Placement
    environment: dict[str, str]
    folder: str
    import_path: list[str]
    own_modules: dict[str, str | None]  # name and file
    arguments: list[str]
    interactive: bool
    ahead: bool = False  # started before there is a task for it
    attempt: int = 0


class Stay(NamedTuple):
    """For kept ranks, which stay up after the task unless it is the last."""

    last: bool
    was_taken: bool  # the notebook has applied the reply before this task
    is_request: bool  # for values only: no code runs, and nothing interrupts it
    regroup: bool = False  # an earlier task was cut short
    variables: dict[str, str | None] = {}  # noqa: RUF012  # those of the environment that changed since then
    folder: str | None = None
    import_path: tuple[str, ...] = ()
    own_modules: dict[str, str | None] = {}  # noqa: RUF012


class Division(NamedTuple):
    """For a task that runs once, in rank 0, with the other ranks as its helpers."""

    always: bool  # even where it gains no time
    device_count: int  # how many parts can run at once
    lone_threads: int | None  # for rank 0 between divided calls, unless the user chose a number
    creates_graph: bool  # the code takes gradients of gradients


class Task(NamedTuple):
    shipment: Parcel
    spill_folder: str
    debug: bool
    fold: int = 0
    stay: Stay | None = None
    is_saved: bool = False  # for `resume`, which has to know what else the fold read
    division: Division | None = None

    @property
    def stays(self) -> bool:
        return self.stay is not None and not self.stay.last

    @property
    def runs_code(self) -> bool:
        return not (self.stay and self.stay.is_request)


class Answer(NamedTuple):
    """To the question with this ticket: a value, or an exception for the rank to raise."""

    ticket: int
    value: Any


class Release(NamedTuple):
    """To a kept rank that has finished: others may be waiting for it in a collective."""


class Interrupt(NamedTuple):
    signal: int = signal.SIGINT


class Kill(NamedTuple):
    pass


class DumpStack(NamedTuple):
    pass


# From a rank


class Waiting(NamedTuple):
    """The rank was started ahead of its task, and has nothing left to do until that comes."""


class Started(NamedTuple):
    """The rank has its task."""


class Logged(NamedTuple):
    step: float | None
    metrics: dict[str, Any]


class Displayed(NamedTuple):
    data: dict[str, Any]
    metadata: dict[str, Any]
    display_id: str | None
    update: bool


class Cleared(NamedTuple):
    wait: bool


class Usage(NamedTuple):
    host_bytes: int
    device_bytes: int | None
    waiting_share: float | None = None  # of the time so far, for loaders


class Divided(NamedTuple):
    """A call of a module of this class has been."""

    name: str


class Noted(NamedTuple):
    """One line for the user, shown once however many ranks say it."""

    text: str


class NotedIfAllAgree(NamedTuple):
    text: str
    evidence: bytes


class Deposited(NamedTuple):
    """The rank's shards, for whichever ranks collect them. It needn't wait for those."""

    shards: Parcel


class Unwinding(NamedTuple):
    """KeyboardInterrupt has been raised in the user's code."""


class Raised(NamedTuple):
    trace: Trace
    lost_peer: bool


class CodeEnded(NamedTuple):
    interrupted: bool


class Unsent(NamedTuple):
    """What a kept rank holds, and the notebook hasn't confirmed that it has."""

    numbers: set[int]  # of changed objects
    names: dict[str, bool]  # of variables: whether each was bound, or else deleted
    sharded: set[int] = set()  # noqa: RUF012  # the numbers of models and optimizers that it holds in another form
    unfit: str = ""  # why it couldn't go on after a failure


class Replied(NamedTuple):
    reply: Parcel | None  # None if the task never arrived whole, or if the reply couldn't be written
    unsent: Unsent | None = None  # from a kept rank at which the task arrived


class Released(NamedTuple):
    lock: str


class Question(NamedTuple):
    ticket: int
    about: Meeting | Collect | Offer | Acquire | Prompt | MayDebug | Displayed | Cleared


class Meeting(NamedTuple):
    """Answered with every rank's contribution, once all have asked."""

    operation: str
    contribution: Any


class Collect(NamedTuple):
    """Answered with every rank's deposit."""


class Offer(NamedTuple):
    """Of changes that the rank could send. Answered with the digests of those that another rank sends."""

    digests: set[bytes]


class Acquire(NamedTuple):
    lock: str


class Prompt(NamedTuple):
    text: str
    secret: bool


class MayDebug(NamedTuple):
    pass


# From a supervisor, about a rank


class Joined(NamedTuple):
    pid: int
    process_group: int
    port: int


class Output(NamedTuple):
    data: bytes


class Stack(NamedTuple):
    frames: tuple[Frame, ...]


class Exited(NamedTuple):
    code: int | None  # negative for a signal; None where the supervisor isn't the parent


# From a supervisor, about the group


class Broke(NamedTuple):
    reason: str


class Closed(NamedTuple):
    """Every process of the group is gone."""
