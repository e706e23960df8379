"""One small function for each kind of object that pickle gets wrong or refuses."""

from nblaunch.shipping.rules import frames, libraries
from nblaunch.shipping.rules.python import process_wide_objects
from nblaunch.shipping.rules.pytorch import reduce_compiled
from nblaunch.shipping.rules.tables import (
    CREATE_IT_THERE,
    EITHER_WAY,
    TO_NOTEBOOK,
    TO_RANKS,
    TO_SEVERAL_RANKS,
    Rules,
    kind,
    same,
)

__all__ = [
    "CREATE_IT_THERE",
    "EITHER_WAY",
    "TO_NOTEBOOK",
    "TO_RANKS",
    "TO_SEVERAL_RANKS",
    "Rules",
    "frames",
    "kind",
    "libraries",
    "process_wide_objects",
    "reduce_compiled",
    "same",
]
