"""A rank other than 0: it holds replicas, and serves calls until rank 0 is through."""

from __future__ import annotations

import contextlib
import logging
import sys
import warnings
from typing import Any

import torch

from nblaunch.channel import Channel
from nblaunch.dividing import messages
from nblaunch.dividing.check import Subject, Verdict, check
from nblaunch.dividing.messages import Done, Doubt, Failed, Form, Request
from nblaunch.dividing.part import Abandoned, Part
from nblaunch.dividing.replicas import Replicas
from nblaunch.dividing.wire import Wire

Tensor = torch.Tensor


class Helper:
    def __init__(self, lead: Channel, wire: Wire) -> None:
        self._lead, self._wire, self._replicas = lead, wire, Replicas(wire.device)
        self._parts: dict[int, Part] = {}
        self._to_deliver: list[Tensor] = []
        self._gradients: dict[int, Tensor] = {}

    def serve(self) -> None:
        sys.breakpointhook = _refuse_breakpoint
        with contextlib.suppress(EOFError), warnings.catch_warnings():
            while True:
                self._obey(self._lead.receive())
                # Rank 0 shows the same ones. Its settings may just have arrived, and turned them on.
                warnings.simplefilter("ignore")
                logging.disable()

    def _obey(self, message: object) -> None:
        match message:
            case messages.Update():
                self._wire.broadcast(self._replicas.update(message))
            case messages.Check(request, at_full_size):
                self._answer(self._check, request, self._receive(request.forms), at_full_size)
            case messages.Forward(call, request, seed, pools, finished):
                self._parts = {number: part for number, part in self._parts.items() if number not in finished}
                self._answer(self._forward, call, request, self._receive(request.forms), seed, pools)
            case messages.Backward(call, forms, keeps_graph):
                received = iter(self._receive(list(filter(None, forms.values()))))
                self._answer(
                    self._backward, call, {at: form and next(received) for at, form in forms.items()}, keeps_graph
                )
            case messages.Deliver():
                self._wire.send(self._to_deliver, 0)
                self._to_deliver = []
            case messages.Reduce(keys):
                tensors, own, self._gradients = self._replicas.tensors, self._gradients, {}
                self._wire.reduce([own[key] if key in own else torch.zeros_like(tensors[key]) for key in keys])
            case messages.Abandon():
                self._to_deliver, self._gradients = [], {}

    def _receive(self, forms: list[Form]) -> list[Tensor]:
        tensors = self._wire.receive([form.empty(self._wire.device) for form in forms], 0)
        return [tensor.requires_grad_(form.requires_grad) for tensor, form in zip(tensors, forms, strict=True)]

    def _answer(self, work: Any, *arguments: Any) -> None:
        try:
            answer = work(*arguments)
        except Doubt as doubt:
            answer = Failed(doubt.args[0], doubt.spoiled)
        except (Exception, Abandoned) as error:
            answer = Failed(f"it failed on another device ({type(error).__name__}: {str(error)[:200]})")
        self._lead.send(answer)

    def _gather(self, values: Any) -> Any:
        self._lead.send(messages.Share(values))
        if isinstance(answer := self._lead.receive(), messages.Abandon):
            raise Abandoned
        return answer.values

    def _subject(self, request: Request) -> Subject:
        replica = self._replicas.take_up(request.model)
        return Subject(replica.model, request.arguments, replica.namespace, replica.tensors)

    def _check(self, request: Request, inputs: list[Tensor], at_full_size: bool) -> Verdict:
        subject = self._subject(request)
        before, places = (
            self._replicas.digest_now(request.model),
            [each.data_ptr() for each in subject.tensors.values()],
        )
        with request.conditions.in_force(self._wire.device):
            verdict = check(subject, inputs, at_full_size)
        if places != [each.data_ptr() for each in subject.tensors.values()]:
            raise Doubt("it changes a buffer or a weight")
        if self._replicas.digest_now(request.model) != before:
            raise Doubt("it changes an attribute or a variable")
        return verdict

    def _forward(self, call: int, request: Request, inputs: list[Tensor], seed: int | None, pools: bool) -> Done:
        subject = self._subject(request)
        with request.conditions.in_force(self._wire.device):
            part = Part(subject, inputs, seed, pools, self._gather)
        if any(each.requires_grad for each in part.outputs):
            self._parts[call] = part
        self._to_deliver = list(part.outputs)
        return Done(dict(enumerate(map(Form.of, part.outputs))), part.skeleton)

    def _backward(self, call: int, pulls: dict[int, Tensor | None], keeps_graph: bool) -> Done:
        part = self._parts[call] if keeps_graph else self._parts.pop(call)
        filled = {at: torch.zeros_like(part.outputs[at]) if pull is None else pull for at, pull in pulls.items()}
        of_inputs, self._gradients = part.backward(filled, keeps_graph)
        self._to_deliver = list(of_inputs.values())
        return Done({at: Form.of(each) for at, each in of_inputs.items()}, keys=frozenset(self._gradients))


def _refuse_breakpoint(*_: object) -> None:
    raise Doubt("it has a breakpoint")
