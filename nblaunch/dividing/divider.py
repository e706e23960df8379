"""On rank 0: take each outermost call of a module, and divide it, or else run it and try its children."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.compiler import is_compiling

from nblaunch import events
from nblaunch.dividing import estimate, messages
from nblaunch.dividing.call import DividedCall
from nblaunch.dividing.check import Subject, Verdict, agrees_here
from nblaunch.dividing.messages import Conditions, Doubt, Form, Request
from nblaunch.dividing.replicas import Description, Originals, describe_model
from nblaunch.dividing.team import Gone, Team
from nblaunch.dividing.values import classes_in, flatten, row_count
from nblaunch.dividing.verdicts import Verdicts
from nblaunch.ranks.context import Context, note
from nblaunch.training.internals import is_watched_by_torch

Tensor = torch.Tensor
_plain_call = nn.Module.__call__
_TOO_SMALL = "each call is too little work to gain from more devices"
_CALLS_BEFORE_A_NOTE = 200


class _TooSmall(Exception):
    pass


class _NotNow(Exception):
    """It says nothing about the next call."""


@dataclass
class _History:
    """Of one module."""

    calls: int = 0
    verdicts: Verdicts = field(default_factory=Verdicts)
    # By the manner of the call:
    too_small: dict[Any, int] = field(default_factory=dict)  # up to this many elements
    waits: dict[Any, tuple[int, int]] = field(default_factory=dict)  # after a doubt: until which call, and for how many
    reason: str = ""
    weight_count: int = 0


class Divider:
    def __init__(self, context: Context, team: Team, division: events.Division) -> None:
        self._context, self._team, self._division = context, team, division
        self._originals, self._histories = Originals(), dict[int, _History]()
        self._thread, self._is_off, self._depth = threading.get_ident(), False, 0
        self._process = os.getpid()
        self._shared_threads = torch.get_num_threads()
        self._changes = Counter[int]()  # by key, of the tensors that a check takes for steady
        # Weights times calls: of all outermost calls, of those divided, and by what stood in the way.
        self._work, self._divided_work, self._obstacles = 0, 0, Counter[tuple[str, str]]()
        self._outermost_calls, self._names, self._has_said = 0, set[str](), False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._is_off or threading.get_ident() != self._thread:
                return _plain_call(module, *args, **kwargs)
            return self._call(module, args, kwargs)

        with (
            mock.patch.object(nn.Module, "__call__", call),
            mock.patch.object(nn.DataParallel, "forward", _without_data_parallel),
        ):
            torch.set_num_threads(self._division.lone_threads or self._shared_threads)
            yield
        self._say_if_little_was_divided()

    def _call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (history := self._histories.get(key := id(module))) is None:
            history = self._histories[key] = _History()
            weakref.finalize(module, self._histories.pop, key).atexit = False
        history.calls += 1
        if history.calls <= 2:  # the first call of a lazy module makes its weights
            history.weight_count = sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))
        manner = torch.is_grad_enabled(), module.training, len(args), *kwargs
        elements = sum(each.numel() for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        self._is_off, is_small = True, elements <= history.too_small.get(manner, -1)
        try:
            is_due = history.weight_count and history.calls >= history.waits.get(manner, (0, 0))[0]
            if is_due and not is_small and self._may_divide():
                try:
                    output = self._divide(module, args, kwargs, history)
                    self._count(module, history, is_divided=True)
                    history.waits.pop(manner, None)
                    return output
                except _TooSmall:
                    history.reason, history.too_small[manner], is_small = _TOO_SMALL, elements * 5 // 4, True
                except (_NotNow, Gone):
                    pass
                except Exception as error:  # whatever stands in the way, the plain call may well work
                    wait = 4 * history.waits.get(manner, (0, 0))[1] or 1  # its first call may have filled a cache
                    history.reason = str(error) if isinstance(error, Doubt) else f"checking it raised {error!r:.200}"
                    history.waits[manner] = history.calls + wait, wait
            self._count(module, history, is_divided=False)
            self._is_off, self._depth = is_small, self._depth + 1
            try:
                return _plain_call(module, *args, **kwargs)
            finally:
                self._depth -= 1
        finally:
            self._is_off = False

    def _may_divide(self) -> bool:
        is_loader_worker = os.getpid() != self._process
        return self._team.is_up and not is_loader_worker and not is_watched_by_torch()

    def _divide(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], history: _History) -> Any:
        namespace, device, division = self._context.namespace, self._context.device, self._division
        if isinstance(module, nn.DataParallel):
            raise _NotNow  # its module's call comes next
        arguments, inputs = flatten((args, kwargs), namespace)
        elements, classes = sum(each.numel() for each in inputs), classes_in(arguments, namespace)
        if not division.always and (
            division.device_count < 2 or estimate.is_surely_too_small(history.weight_count, elements)
        ):
            raise _TooSmall
        if max(row_count(inputs, 0), row_count(inputs, 1)) < 2:
            raise _NotNow
        model = describe_model(module, classes, namespace, self._originals.key_of)
        elsewhere = {each.device for each in (*inputs, *model.tensors.values()) if not each.is_cpu}
        if elsewhere | {each.device for each in module.parameters()} != {device}:
            raise Doubt(f"it isn't on {device}")
        subject = Subject(module, arguments, namespace, model.tensors)
        request = Request(model.digest, arguments, list(map(Form.of, inputs)), Conditions.now(device))
        self._send(model)
        changes = {key: self._changes[key] for key in model.tensors}
        check = functools.partial(self._check, subject, model, request, inputs)
        verdict = history.verdicts.verdict_for(request, changes, history.calls, not model.has_unknown_code, check)
        if (parts := min(self._team.size, row_count(inputs, verdict.dim) // verdict.fewest_rows)) < 2:
            raise _NotNow
        if not verdict.is_repeatable and division.creates_graph and request.conditions.has_gradients:
            raise Doubt("the code takes gradients of gradients, and its dropout or checkpoints can't be repeated")
        weights, at_once = list(model.tensors.values()), min(parts, division.device_count)
        if not (division.always or estimate.gains(verdict, weights, elements, at_once, device, self._shared_threads)):
            raise _TooSmall
        return DividedCall(self._team, model, subject, request, verdict, self._shared_threads).run(inputs, parts)

    def _send(self, model: Description) -> None:
        with self._team.talking():
            update = self._originals.update_for(model)
            if any(update):
                self._team.tell(update)
                self._team.wire.broadcast([model.tensors[key] for key in update.changed])
            for parcel in update.models.values():
                parcel.file.close()
        self._changes.update(key for key in update.changed if _is_steady(model.tensors[key]))

    def _check(self, subject: Subject, model: Description, request: Request, inputs: list[Tensor]) -> Verdict:
        team = self._team
        with team.talking():
            team.start(1, messages.Check(request, at_full_size=model.has_unknown_code))
            team.wire.send(inputs, 1)
            answer = team.answers()[1]
        if isinstance(answer, messages.Failed):
            self._originals.forget(model, answer.spoiled)
            raise Doubt(answer.reason)
        # The helper has only what can be sent. This finds what else rank 0 has, such as a patch to a library.
        verdict: Verdict = answer
        if not agrees_here(subject, inputs, verdict):
            raise Doubt("it gives other results in another process")
        return verdict

    def _count(self, module: nn.Module, history: _History, is_divided: bool) -> None:
        if is_divided:
            self._divided_work += history.weight_count
            if (name := type(module).__name__) not in self._names:
                self._names.add(name)
                self._context.link.tell(events.Divided(name))
        elif history.reason:
            self._obstacles[type(module).__name__, history.reason] += history.weight_count
        if not self._depth:
            self._work, self._outermost_calls = self._work + history.weight_count, self._outermost_calls + 1
            if self._outermost_calls == _CALLS_BEFORE_A_NOTE:
                self._say_if_little_was_divided()

    def _say_if_little_was_divided(self) -> None:
        if self._obstacles and 2 * self._divided_work < self._work and not self._has_said:
            ((name, reason), _), *_ = self._obstacles.most_common(1)
            amount, self._has_said = "Little" if self._divided_work else "Nothing", True
            note(f"{amount} was divided among the devices: `{name}` runs whole, because {reason}.")


def _is_steady(tensor: Tensor) -> bool:
    """A frozen number may be a gate."""
    return not tensor.requires_grad and (not isinstance(tensor, nn.Parameter) or tensor.numel() == 1)


def _without_data_parallel(wrapper: nn.DataParallel[Any], *args: Any, **kwargs: Any) -> Any:
    """The module's own call is divided instead. The wrapper would have moved the arguments too."""
    if wrapper.device_ids:
        ((args, kwargs),) = nn.parallel.scatter((args, kwargs), wrapper.device_ids[:1])
    return wrapper.module(*args, **kwargs)
