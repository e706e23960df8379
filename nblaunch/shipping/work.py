"""What a rank can be asked to run."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any, NamedTuple

CONTEXT_NAMES = ("rank", "local_rank", "world_size", "device")


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    takes_index: bool = False
    argument_names: tuple[str, ...] = ()  # the notebook's name for each of args and kwargs, for messages
    folds: tuple[Any, ...] | None = None  # one of these is the first argument

    def run(self, namespace: dict[str, Any], rank: int, fold: int) -> Any:
        first = [rank] if self.takes_index else [] if self.folds is None else [self.folds[fold]]
        value = self.function(*first, *self.args, **self.kwargs)
        return _await(value) if inspect.iscoroutine(value) else value

    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.argument_names, (*self.args, *self.kwargs.values()), strict=True))

    def inputs(self) -> dict[str, Any]:
        """By a name for messages, all that the call holds."""
        inputs, function = self.arguments(), self.function
        while isinstance(function, functools.partial):
            inputs.update({f"args[{index}]": each for index, each in enumerate(function.args)}, **function.keywords)
            function = function.func
        if isinstance(function, MethodType):
            inputs["self"], function = function.__self__, function.__func__
        items = {} if self.folds is None else {"folds": self.folds}
        return {**inputs, **items, getattr(function, "__name__", "self"): function}


class Cell(NamedTuple):
    statements: CodeType
    last_expression: CodeType | None
    context_names: tuple[str, ...]  # those of CONTEXT_NAMES that the rank is to define
    device_as_text: bool
    out: tuple[str, ...] | None
    gather: tuple[str, ...]
    folds: range | None = None
    temporaries: frozenset[str] = frozenset()  # names that only hold a loop's latest turn

    def run(self, namespace: dict[str, Any], rank: int, fold: int) -> Any:
        _evaluate(self.statements, namespace)
        return _evaluate(self.last_expression, namespace) if self.last_expression else None

    def codes(self) -> list[CodeType]:
        return [code for code in (self.statements, self.last_expression) if code]


class Fetch(NamedTuple):
    """Kept ranks run nothing, and send these variables and the changes to these objects. None is everything."""

    names: frozenset[str] | None
    numbers: frozenset[int] = frozenset()
    folds: None = None


Work = Call | Cell | Fetch


def _evaluate(code: CodeType, namespace: dict[str, Any]) -> Any:
    value = eval(code, namespace)
    return _await(value) if code.co_flags & inspect.CO_COROUTINE else value


def _await(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


def signature_of(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # annotations are lazy there, and may name what isn't defined
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
    return inspect.signature(function, follow_wrapped=follow_wrapped)
