"""The pickler for the way back: what the notebook has goes by number, and what can't go is left out alone."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from nblaunch.shipping import rules
from nblaunch.shipping.arrays import Refer
from nblaunch.shipping.pickler import Pickler
from nblaunch.shipping.placeholders import Unreturned, describe


class ReturningPickler(Pickler):
    def __init__(self, namespace: dict[str, Any], refer: Refer, numbers: dict[int, int]) -> None:
        self.numbers = numbers
        self.losses: list[object] = []
        super().__init__(namespace, refer, rules.TO_NOTEBOOK)

    def persistent_id(self, value: object) -> int | None:
        return self.numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)):
            return super().reducer_override(value)
        try:
            return self.reduction(value)
        except Exception:
            self.losses.append(value)
            return Unreturned, (describe(value),)
