"""When to interrupt ranks, kill them or look at their stacks. It only decides."""

from __future__ import annotations

import math
import signal

from nblaunch import events, phrases
from nblaunch.run import diagnosis
from nblaunch.run.state import Phase, RankState, RunState, StopReason

Commands = list[tuple[int, object]]

# After a failure, for ranks that are about to hit the same error.
SETTLE_S = 0.25
# For a rank that doesn't answer the interrupt, once no other is still saving. Rank 0 holds the results.
UNANSWERED_S = 4
UNANSWERED_RANK_ZERO_S = 8
# For `finally` blocks and exit hooks, when no user is there to interrupt again.
SAVING_S = 120
SILENCE_S = 120
SILENCE_AFTER_A_RANK_ENDED_S = 20
_STACK_DELAY_S = 0.3
_STOPPING = "Stopping. The ranks may finish saving; interrupt again to kill them."
_STILL_SENDING = "The kept ranks are still sending. Interrupting again kills them, and loses all that they hold."


class Stopping:
    def __init__(
        self, state: RunState, timeout_s: float | None, keeps_ranks: bool = False, runs_code: bool = True
    ) -> None:
        self._state, self._timeout_s, self._keeps_ranks = state, timeout_s, keeps_ranks
        self._runs_code = runs_code
        self._told: set[tuple[int, type]] = set()
        self._stopped_at = self._last_progress_at = 0.0
        self._silence_seen_at = 0.0
        self._silence_reported = True

    def commands(self, now: float, interrupts: int, number: int = signal.SIGINT) -> Commands:
        state, self._signal = self._state, number
        alive = [rank for rank in state.ranks if not self._is_through(rank) and not rank.killed]
        if interrupts > 1:
            state.stop_reason = "interrupt"
            return self._kill(alive, now)
        if interrupts and state.stop_reason != "interrupt":
            is_new, state.stop_reason = state.stop_reason is None, "interrupt"
            state.notice = _STOPPING if self._runs_code else _STILL_SENDING
            return self._interrupt(now) if is_new else []
        if state.stop_reason:
            return self._tell_to_stop() + self._escalate(alive, now)
        if state.prompts or any(rank.debugging for rank in state.ranks):
            state.active_at = now
            return []
        if reason := self._reason_to_stop(now):
            state.stop_reason = reason
            state.notice = "" if reason == "interrupt" else diagnosis.headline(state, self._timeout_s)
            return self._interrupt(now)
        return self._watch_silence(alive, now)

    def _reason_to_stop(self, now: float) -> StopReason | None:
        state = self._state
        if state.broke or any(rank.failed and now - rank.ended_at >= SETTLE_S for rank in state.ranks):
            return "failure"
        if any(rank.interrupted for rank in state.ranks):
            return "interrupt"
        is_late = self._timeout_s and state.running_since and now - state.running_since > self._timeout_s
        return "timeout" if is_late and any(rank.phase < Phase.REPLYING for rank in state.ranks) else None

    def _interrupt(self, now: float) -> Commands:
        self._stopped_at = self._last_progress_at = now
        return self._tell_to_stop()

    def _tell_to_stop(self) -> Commands:
        """Each rank is told once. One that hasn't started is told when it has."""
        if not self._runs_code:
            return []
        running = [rank for rank in self._state.ranks if rank.phase is Phase.RUNNING or rank.debugging]
        due: Commands = [
            (rank.rank, command) for command in (events.DumpStack(), events.Interrupt(self._signal)) for rank in running
        ]
        due += [(rank.rank, events.Release()) for rank in self._state.ranks if self._keeps_ranks and rank.replied]
        fresh = [(rank, command) for rank, command in due if (rank, type(command)) not in self._told]
        self._told.update((rank, type(command)) for rank, command in fresh)
        return fresh

    def _is_through(self, rank: RankState) -> bool:
        return rank.phase is Phase.GONE or (self._keeps_ranks and rank.replied)

    def _escalate(self, alive: list[RankState], now: float) -> Commands:
        # Packing a result is our own code, and takes as long as it takes.
        saving = [rank for rank in alive if rank.phase is Phase.UNWINDING or rank.replied]
        if self._state.stop_reason != "interrupt" and saving and now - self._stopped_at > SAVING_S:
            return self._kill(saving, now)
        # One that hasn't answered may be in a collective, which ends when the others do.
        if any(rank.phase >= Phase.UNWINDING and not rank.collecting for rank in alive):
            self._last_progress_at = now
        unanswered = [rank for rank in alive if rank.phase < Phase.UNWINDING]
        others = [rank for rank in unanswered if rank.rank != 0]
        patience_s: float = UNANSWERED_S if others else UNANSWERED_RANK_ZERO_S
        if self._signal != signal.SIGINT:  # only the script's own handler hears it, and doesn't tell us
            patience_s = SAVING_S
        if self._keeps_ranks:  # a kill would cost all that they hold
            patience_s = math.inf if self._state.stop_reason == "interrupt" else SAVING_S
        return self._kill(others or unanswered, now) if now - self._last_progress_at > patience_s else []

    def _kill(self, ranks: list[RankState], now: float) -> Commands:
        self._last_progress_at = now
        for rank in ranks:
            rank.killed = True
        return [(rank.rank, events.Kill()) for rank in ranks]

    def _watch_silence(self, alive: list[RankState], now: float) -> Commands:
        state = self._state
        ended = [rank.ended_at for rank in state.own_ranks if self._is_through(rank) and not rank.is_helper]
        since = max([state.active_at, *ended])
        if since > self._silence_seen_at:
            state.notice, self._silence_reported = "", True
        elif not self._silence_reported and now - self._silence_seen_at > _STACK_DELAY_S:
            state.notice = f"No output for {phrases.duration(now - since)}.\n{diagnosis.whereabouts(state)}"
            self._silence_reported = True
        # Each look at one silence comes twice as late as the last.
        due_s = max(SILENCE_AFTER_A_RANK_ENDED_S if ended else SILENCE_S, 2 * (self._silence_seen_at - since))
        if now - since < due_s:
            return []
        self._silence_seen_at, self._silence_reported = now, False
        return [(rank.rank, events.DumpStack()) for rank in alive]
