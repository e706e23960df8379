"""From a function and its arguments to work for the ranks. What can't be called is refused here."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from nblaunch.errors import wrong_call
from nblaunch.shipping.work import Call, signature_of

_INDEX_NAME = re.compile(
    r"_*(i|idx|index|rank|ordinal|gpu|core|proc|process|pid|(local|global|world|device|gpu|core|proc|process|worker)"
    r"_?(rank|id|idx|index|num|ordinal))?"
)


def describe_call(function: Callable[..., Any], args: Any, kwargs: Any, namespace: dict[str, Any]) -> Call:
    if not isinstance(args, (tuple, list, type(None))):
        raise wrong_call(
            f"`args` must be a tuple or list, not {type(args).__name__}. For one argument, write (value,)."
        )
    if not isinstance(kwargs, Mapping):
        raise wrong_call(f"`kwargs` must be a dict, not {type(kwargs).__name__}.")
    args = tuple(args or ())
    return Call(
        function, args, dict(kwargs), takes_index(function, args, kwargs), _argument_names(args, kwargs, namespace)
    )


def refuse_uncallable(function: object) -> None:
    if not callable(function):
        raise wrong_call(
            f"The first argument must be callable, not {type(function).__name__}. Write `train`, not `train()`."
        )


def takes_index(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether it was written for xmp.spawn or mp.spawn. Arguments that fit neither way are a TypeError."""
    if inspect.isgeneratorfunction(function):
        raise wrong_call("A generator function would run none of its code. Return a list instead of yielding.")
    for follow_wrapped in (True, False):  # a decorator may supply arguments itself
        try:
            signature = signature_of(function, follow_wrapped)
        except ValueError:  # a builtin that doesn't tell
            return False
        if (problem := _mismatch(signature, args, kwargs)) is None:
            return False
        first = next(iter(signature.parameters), "?")
        if _INDEX_NAME.fullmatch(first) and _mismatch(signature, (0, *args), kwargs) is None:
            return True
    raise wrong_call(
        f"{getattr(function, '__name__', 'The function')}{signature} can't be called with these arguments: {problem}. "
        "Pass its arguments as args=(...). A first parameter named `rank` or `index` gets the rank."
    )


def _mismatch(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None


def _argument_names(args: tuple[Any, ...], kwargs: Mapping[str, Any], namespace: dict[str, Any]) -> tuple[str, ...]:
    labelled = {**{f"args[{index}]": value for index, value in enumerate(args)}, **kwargs}
    names = {id(value): name for name, value in namespace.items() if not name.startswith("_")} if labelled else {}
    return tuple(names.get(id(value), label) for label, value in labelled.items())
