"""Launching a function."""

from __future__ import annotations

import itertools
import numbers
import sys
from collections.abc import Callable, Iterable
from typing import Any

from nblaunch import kept_ranks
from nblaunch.call import describe_call, refuse_uncallable, takes_index
from nblaunch.errors import OptionError, wrong_call
from nblaunch.folds.results import FoldResults
from nblaunch.launch import launch_call, launch_folds, machines_for, plan_here
from nblaunch.modules import running_shell
from nblaunch.planning.options import MOST_FOLDS, POSITIONAL_NAMES, parse_options, split_fold_options
from nblaunch.planning.plan import Plan
from nblaunch.run.handle import Run
from nblaunch.shipping.shipment import Needs
from nblaunch.shipping.work import Call


def notebook_launcher(function: Callable[..., Any], *positional: Any, **keywords: Any) -> list[Any]:
    """Run `function` on every rank, and return the list of their values.

    The second argument is the number of processes, or a tuple of arguments as in accelerate:

        notebook_launcher(train, 8)
        notebook_launcher(train, (config,), num_processes=2, mixed_precision="bf16")

    Keywords: `args`, `kwargs`, `num_processes`, `accelerator`, `devices`, `start_method`, `env`, `timeout`,
    `log_dir`, `debug`, and those of `accelerate.notebook_launcher`.
    """
    results: list[Any] = _launch_function(function, positional, keywords, background=False).wait()
    return results


def start(function: Callable[..., Any], *positional: Any, **keywords: Any) -> Run:
    """Like `notebook_launcher`, but it returns at once. The run's `.wait()` gives the values."""
    return _launch_function(function, positional, keywords, background=True)


def run_folds(function: Callable[[Any], Any], folds: int | Iterable[Any], **keywords: Any) -> FoldResults:
    """Call `function` with each item of `folds`, each time in a fresh process, as many at once as there are devices.

    A number stands for `range(folds)`. Keywords: `num_workers`, `ranks_per_fold`, `retries`, `timeout` (for each
    fold), `resume` (a folder), and those of `notebook_launcher` that choose devices and surroundings.
    """
    refuse_uncallable(function)
    options, rest = split_fold_options(keywords)
    items = _fold_items(folds)
    if takes_index(function, items[:1], {}):
        raise wrong_call("A fold's function takes one argument: its item. nblaunch.rank() gives the rank.")
    kept_ranks.refresh(values=(function, items))
    with machines_for(rest, namespace := _namespace()) as machines:
        run = launch_folds(machines, options, Call(function, folds=items), namespace, Needs())
    results: FoldResults = run.wait()
    return results


def _fold_items(folds: Any) -> tuple[Any, ...]:
    if isinstance(folds, numbers.Integral):
        folds = range(int(folds))
    if isinstance(folds, str) or not isinstance(folds, Iterable):
        hint = " Pass its .split(X)." if hasattr(folds, "get_n_splits") else ""
        raise wrong_call(f"`folds` must be a number or an iterable of items, not a {type(folds).__name__}.{hint}")
    items = tuple(itertools.islice(folds, MOST_FOLDS + 1))
    if not 1 <= len(items) <= MOST_FOLDS:
        spent = " A generator such as .split(X) can be used only once." if not items else ""
        raise OptionError(f"There must be from 1 to {MOST_FOLDS:,} folds.{spent}")
    return items


def _namespace() -> dict[str, Any]:
    namespace: dict[str, Any] = shell.user_ns if (shell := running_shell()) else vars(sys.modules["__main__"])
    return namespace


def plan(*positional: Any, **keywords: Any) -> Plan:
    """What `notebook_launcher` would do with these options. Nothing is started."""
    keywords.pop("function", None)
    positional = positional[1:] if positional and callable(positional[0]) else positional
    options = _by_name(positional, keywords)
    parsed = parse_options({name: value for name, value in options.items() if name not in ("args", "kwargs")})
    if parsed.is_remote:
        raise OptionError("A plan for other machines needs a connection to them. `nblaunch doctor` makes one.")
    return plan_here(parsed)


def _launch_function(
    function: Callable[..., Any], positional: tuple[Any, ...], keywords: dict[str, Any], background: bool
) -> Run:
    refuse_uncallable(function)
    options, namespace = _by_name(positional, keywords), _namespace()
    call = describe_call(function, options.pop("args", None), options.pop("kwargs", None) or {}, namespace)
    kept_ranks.refresh(values=(function, call.args, call.kwargs))
    return launch_call(options, call, namespace, background)


def _by_name(positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    starts_with_count = positional and isinstance(positional[0], numbers.Number)
    names = ("num_processes",) if starts_with_count else ("args", *POSITIONAL_NAMES)
    if len(positional) > len(names):
        raise wrong_call("Too many positional arguments. The function's own go in args=(...).")
    named = dict(zip(names, positional, strict=False))
    if twice := named.keys() & keywords.keys():
        raise wrong_call(f"`{twice.pop()}` was given twice, by position and by name.")
    return {**named, **keywords}
