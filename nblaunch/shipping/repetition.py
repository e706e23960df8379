"""Notice, before the hours are spent, training that every rank would merely repeat."""

from __future__ import annotations

import re
from collections.abc import Collection

from nblaunch.modules import is_users_own
from nblaunch.shipping.work import Call, Work

NOTE = (
    "Nothing in this code spreads its training, so every rank repeats the same work. "
    "Add `model, loader = nblaunch.prepare(model, loader)` before the loop."
)
# Generous, since a wrong note would mislead and a missing one costs no result.
_MAY_SPREAD = re.compile(
    "rank|world|prepare|dist|parallel|shard|reduce|accelerat|fabric|lightning|deepspeed|xla"
    "|environ|getenv|getpid|current_device|^index$",
    re.IGNORECASE,
)


def is_repeated(work: Work, identifiers: Collection[str], modules: Collection[str]) -> bool:
    """Whether the code trains with no sign of knowing that there are other ranks."""
    trains = "backward" in identifiers and "step" in identifiers
    if not trains or (isinstance(work, Call) and work.takes_index):
        return False
    has_unseen_code = any(map(is_users_own, modules))
    return not has_unseen_code and not any(_MAY_SPREAD.search(str(name)) for name in (*identifiers, *modules))
