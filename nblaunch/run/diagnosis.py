"""Say why a run ended as it did: the first real error, and where everyone else was."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from nblaunch import phrases
from nblaunch.events import Frame
from nblaunch.run import tracebacks
from nblaunch.run.state import Phase, RankState, RunState

_LAST_LINES = 8
_MOST_OTHER_ERRORS = 3
_LIKELY_CAUSES = {
    "SIGKILL": "Most likely the machine ran out of memory. Try fewer ranks or loader workers, or smaller batches.",
    "SIGBUS": "Most likely /dev/shm is full (try num_workers=0), or a memory-mapped file was cut short.",
    "SIGSEGV": "That is a crash in native code.",
    "SIGABRT": "Native code gave up. Its last lines usually say why.",
}
_HINTS = {
    "shared memory": "/dev/shm is probably too small for the loader's workers. Enlarge it, or use num_workers=0.",
    "gloo::EnforceNotMet": "The ranks seem to be in different collectives, or to pass tensors of different sizes.",
    **dict.fromkeys(
        ("google/colab/userdata", "kaggle_secrets"),
        "Secrets need the kernel. Read them in the notebook, and pass them with env={...} (--env NAME=VALUE).",
    ),
}


def culprit(state: RunState) -> RankState | None:
    """The rank whose failure came first, not counting those that only lost a peer."""
    failed = sorted((rank for rank in state.ranks if rank.failed), key=lambda rank: rank.ended_at)
    real = [rank for rank in failed if rank.status != "stopped"]
    if real or not failed:
        return next(iter(real), None)
    left_early = [
        rank for rank in state.ranks if rank.succeeded and not rank.is_helper and rank.ended_at <= failed[0].ended_at
    ]
    return min(left_early, key=lambda rank: rank.ended_at, default=failed[0])


def _grouped(ranks: Iterable[RankState], key: Callable[[RankState], Hashable]) -> list[list[RankState]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return list(groups.values())


def _names(ranks: list[RankState]) -> str:
    return phrases.ranks(rank.rank for rank in ranks)


def _fate(rank: RankState) -> Hashable:
    return rank.raised.trace if rank.raised else (rank.died, rank.exit_code, rank.stack)


def _signal_name(rank: RankState) -> str | None:
    code = rank.exit_code or 0
    return next((each.name for each in signal.Signals if each == -code), f"signal {-code}") if code < 0 else None


def what_happened(ranks: list[RankState]) -> str:
    rank = ranks[0]
    if rank.raised:
        return f"{_names(ranks)} raised {rank.raised.trace.summary.splitlines()[0][:300]}"
    if name := _signal_name(rank):
        return f"{_names(ranks)} {'was' if len(ranks) == 1 else 'were'} killed by {name}."
    code = "" if rank.exit_code is None else f" with code {rank.exit_code}"
    return f"{_names(ranks)} exited{code} without a result."


def headline(state: RunState, timeout_s: float | None) -> str:
    if state.stop_reason == "timeout":
        return f"The run was stopped at its timeout of {timeout_s:g} s."
    rank = culprit(state)
    if rank is None or (state.broke and rank.status != "failed"):
        return state.broke or "The run was stopped."
    if rank.succeeded:
        waiting = [each for each in state.ranks if each.raised]
        advice = "Every rank must reach each collective."
        return f"rank {rank.rank} finished while {_names(waiting)} still waited for it. {advice}"
    return what_happened([each for each in state.ranks if each.failed and _fate(each) == _fate(rank)])


def explain(state: RunState, timeout_s: float | None, gpu_held: str) -> str:
    """The headline and the evidence, in colour."""
    rank = culprit(state)
    if state.stop_reason == "timeout" or rank is None or (state.broke and rank.status != "failed"):
        lines = ["" if state.broke else whereabouts(state)]
    elif rank.succeeded:
        lines = list(_details(next(each for each in state.ranks if each.raised)))
    else:
        lines = list(_details(rank))
    evidence = "\n".join(lines)
    hints = [hint for sign, hint in _HINTS.items() if sign in evidence]
    if gpu_held and "OutOfMemoryError" in evidence:
        hints.append(f"The notebook itself holds {gpu_held}. Deleting those tensors there would leave the ranks more.")
    others = _other_failures(state, rank if state.stop_reason != "timeout" else None)
    return "\n\n".join(filter(None, [headline(state, timeout_s), evidence.strip("\n"), *dict.fromkeys(hints), *others]))


def explain_interrupt(state: RunState) -> str:
    return "\n\n".join(filter(None, [whereabouts(state), *_other_failures(state, None)]))


def _other_failures(state: RunState, shown: RankState | None) -> Iterator[str]:
    real = [rank for rank in state.ranks if rank.status == "failed" and not (shown and _fate(rank) == _fate(shown))]
    for ranks in _grouped(real, _fate)[:_MOST_OTHER_ERRORS]:
        frames = ranks[0].raised.trace.frames if ranks[0].raised else ranks[0].stack
        where = [f"\n    {tracebacks.place(frame)}" for frame in frames if tracebacks.is_users(frame)][-1:]
        yield f"Also, {what_happened(ranks)}{''.join(where)}"


def _details(rank: RankState) -> Iterator[str]:
    if rank.raised:
        yield from tracebacks.trace_lines(rank.raised.trace)
        return
    yield from tracebacks.frame_lines(rank.stack)
    if last_lines := rank.screen.lines_from(max(0, rank.screen.count - _LAST_LINES), _LAST_LINES):
        yield from ("Its last lines:", *(f"    {line.text[:300]}" for line in last_lines))
    yield _LIKELY_CAUSES.get(_signal_name(rank) or "", "")


def whereabouts(state: RunState) -> str:
    """Which ranks are on which line."""
    lines = []
    for ranks in _grouped(state.own_ranks, _position):
        position = _position(ranks[0])
        if isinstance(position, str):
            lines.append(f"{_names(ranks)}: {position}")
            continue
        lines.append(f"{_names(ranks)}:")
        shown = [frame for frame in position if tracebacks.is_users(frame)][-5:]
        for frame in [*shown, *(() if tracebacks.is_users(position[-1]) else position[-1:])]:
            lines += [f"  {tracebacks.place(frame)}", f"    {tracebacks.source_line(frame)}"]
    return "\n".join(lines)


def _position(rank: RankState) -> str | tuple[Frame, ...]:
    if rank.is_helper:
        return "helping rank 0"
    if rank.succeeded:
        return "finished"
    frames = rank.stack or (rank.raised.trace.frames if rank.raised else ())
    return frames or ("starting" if rank.phase is Phase.STARTING else "not in the launched code")
