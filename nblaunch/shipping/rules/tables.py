"""The tables of rules. Kinds are named as text, so that no library is imported for its rule's sake."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nblaunch.shipping.placeholders import Refusal

Rule = Callable[[Any], Any]
Rules = dict[str, Rule]

CREATE_IT_THERE = "Create it inside the launched code, or in a cell that starts with `%%distributed --setup`."

EITHER_WAY: Rules = {}
TO_RANKS: Rules = {}
TO_SEVERAL_RANKS: Rules = {}
TO_NOTEBOOK: Rules = {}


def kind(cls: type) -> str:
    """`package.Class`, whichever of its modules the package keeps the class in."""
    return f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}"


def rule(table: Rules, *kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(kinds, function))
        return function

    return register


def refuse(table: Rules, way_out: str, *kinds: str) -> None:
    @rule(table, *kinds)
    def refusal(_: object) -> Any:
        raise Refusal(way_out)


def same(value: Any) -> Any:
    return value


def _blank(cls: Any) -> Any:
    return object.__new__(cls)


def by_attributes(value: object, **replaced: object) -> Any:
    return _blank, (type(value),), {**vars(value), **replaced}


def set_attributes(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)
