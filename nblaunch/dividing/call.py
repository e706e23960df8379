"""A divided call on rank 0. To autograd it is one operation, so whatever the user's code does with it just works."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nblaunch.dividing import buffers, messages
from nblaunch.dividing.check import Subject, Verdict
from nblaunch.dividing.messages import Done, Doubt, Failed, Form, Request
from nblaunch.dividing.part import Abandoned, Part
from nblaunch.dividing.replicas import Description
from nblaunch.dividing.team import Gone, Team
from nblaunch.dividing.values import blocks, flatten, has_rows, row_count, rows_of, unflatten
from nblaunch.ranks.context import note
from nblaunch.training.internals import backward_keeps_graph

Tensor = torch.Tensor
_numbers = itertools.count()


class DividedCall:
    def __init__(
        self, team: Team, model: Description, subject: Subject, request: Request, verdict: Verdict, threads: int
    ) -> None:
        self._team, self._model, self._subject, self._request, self._verdict = team, model, subject, request, verdict
        self._number, self._threads = next(_numbers), threads
        self._weights = {key: each for key, each in subject.tensors.items() if each.requires_grad}
        self._part: Part | None = None

    def run(self, inputs: list[Tensor], part_count: int) -> Any:
        """After Doubt or Gone it has left no trace, and the call can be made whole."""
        self._blocks = blocks(row_count(inputs, self._verdict.dim), part_count)
        self._helpers, self._forms = list(range(1, part_count)), list(map(Form.of, inputs))
        with self._statistics_kept_unless_done():
            outputs = self._forward(inputs)
        assert self._part
        if any(trained := [each.requires_grad for each in self._part.outputs]):
            for rank in self._helpers:
                weakref.finalize(self, self._team.finished[rank].append, self._number).atexit = False
            outputs = list(_join(self, outputs, trained, *inputs, *self._weights.values()))
        return unflatten(self._verdict.skeleton, outputs, self._subject.namespace)

    @contextlib.contextmanager
    def _statistics_kept_unless_done(self) -> Iterator[None]:
        before = {key: self._subject.tensors[key].clone() for key in self._verdict.statistics}
        try:
            yield
        except BaseException:
            for key, value in before.items():
                self._subject.tensors[key].data.copy_(value)
            raise

    def _forward(self, inputs: list[Tensor]) -> list[Tensor]:
        team, dim, pools = self._team, self._verdict.dim, bool(self._verdict.poolings)
        seed = int(torch.randint(2**62, (), device="cpu")) if self._verdict.draws else None
        with team.talking():
            for rank in self._helpers:
                own, finished = rows_of(inputs, dim, self._blocks[rank]), team.finished[rank]
                request = self._request._replace(forms=list(map(Form.of, own)))
                told = [finished.pop() for _ in range(len(finished))]
                team.start(rank, messages.Forward(self._number, request, seed and seed + rank, pools, told))
                team.wire.send(own, rank)
        self._part, answers = self._beside_helpers(
            lambda: Part(self._subject, rows_of(inputs, dim, self._blocks[0]), seed, pools, team.gather)
        )
        own_answer = Done(dict(enumerate(map(Form.of, self._part.outputs))), self._part.skeleton)
        if not all(self._fits(each, rank, own_answer) for rank, each in {0: own_answer, **answers}.items()):
            self._abandon()
            raise Doubt("its outputs changed their form")
        wholes = [
            self._room_for(each, *output)
            for each, output in zip(self._part.outputs, self._verdict.outputs, strict=True)
        ]
        with team.talking():
            team.tell(messages.Deliver(), self._helpers)
            for rank in self._helpers:
                places = [self._place(at, whole, rank) for at, whole in enumerate(wholes)]
                unused = (torch.empty_like(whole) for whole, place in zip(wholes, places, strict=True) if place is None)
                team.wire.receive([next(unused) if place is None else place for place in places], rank)
        return wholes

    def _beside_helpers(self, work: Callable[[], Any]) -> tuple[Any, dict[int, Done]]:
        """Rank 0's result, and the helpers' answers."""
        result, reason = None, ""
        try:
            with _on_cores(self._threads):
                result = work()
        except (Exception, Abandoned) as error:  # the whole call will raise it again, if it is the user's
            reason = f"it failed on a part of the batch ({type(error).__name__}: {str(error)[:200]})"
        except BaseException:
            self._team.close()
            raise
        with self._team.talking():
            answers = self._team.answers()
        if reason := next((each.reason for each in answers.values() if isinstance(each, Failed)), reason):
            self._abandon()
            raise Doubt(reason)
        return result, answers

    def _abandon(self) -> None:
        with self._team.talking():
            self._team.tell(messages.Abandon(), self._helpers)
        for rank in self._helpers:
            self._team.finished[rank].append(self._number)

    def _fits(self, answer: Done, rank: int, own: Done) -> bool:
        def expected(form: Form, dim: int | None, per_row: int) -> Form:
            sizes = (len(self._blocks[rank]) * per_row if at == dim else size for at, size in enumerate(form.shape))
            return form._replace(shape=tuple(sizes))

        outputs = self._verdict.outputs
        return answer.outputs == self._verdict.skeleton and all(
            len(form.shape) > (outputs[at].dim or -1) and form == expected(own.forms[at], *outputs[at])
            for at, form in answer.forms.items()
        )

    def _room_for(self, own: Tensor, dim: int | None, per_row: int) -> Tensor:
        """The whole output, with rank 0's rows in it."""
        if dim is None:
            return own.detach().clone()
        whole = buffers.empty_like(own, (*own.shape[:dim], self._blocks[-1].stop * per_row, *own.shape[dim + 1 :]))
        whole.narrow(dim, 0, own.shape[dim]).copy_(own.detach())
        return whole

    def _place(self, at: int, whole: Tensor, rank: int) -> Tensor | None:
        (dim, per_row), rows = self._verdict.outputs[at], self._blocks[rank]
        return None if dim is None else whole.narrow(dim, rows.start * per_row, len(rows) * per_row)

    def backward(self, pulls: dict[int, Tensor], saved: Any) -> list[Tensor | None]:
        keeps_graph = backward_keeps_graph()
        if self._part is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True the first time."
            )
        try:
            if torch.is_grad_enabled():  # create_graph=True, for which the helpers' gradients would need a graph too
                return self._backward_alone(pulls, saved.saved_tensors)
            with contextlib.suppress(Doubt, Gone):
                return self._backward(pulls, self._part, keeps_graph)
            return self._backward_alone(pulls, saved.saved_tensors)
        finally:
            self._part = self._part if keeps_graph else None

    def _backward(self, pulls: dict[int, Tensor], part: Part, keeps_graph: bool) -> list[Tensor | None]:
        team, dim, count = self._team, self._verdict.dim, self._blocks[-1].stop
        with team.talking():
            for rank in self._helpers:
                theirs = {at: self._place(at, pull, rank) for at, pull in pulls.items()}
                forms = {at: None if each is None else Form.of(each.detach()) for at, each in theirs.items()}
                team.start(rank, messages.Backward(self._number, forms, keeps_graph))
                team.wire.send([each for each in theirs.values() if each is not None], rank)
        own = {at: pull if (place := self._place(at, pull, 0)) is None else place for at, pull in pulls.items()}
        (of_inputs, of_weights), answers = self._beside_helpers(lambda: part.backward(own, keeps_graph))
        wholes: dict[int, Tensor] = {}

        def add(rank: int, gradients: dict[int, Tensor]) -> None:
            for at, gradient in gradients.items():
                form, rows = self._forms[at], self._blocks[rank]
                whole = wholes[at] = wholes[at] if at in wholes else gradient.new_zeros(form.shape)
                (whole.narrow(dim, rows.start, len(rows)) if has_rows(form.shape, dim, count) else whole).add_(gradient)

        add(0, of_inputs)
        keys = [key for key in self._weights if key in of_weights or any(key in each.keys for each in answers.values())]
        sums = {key: of_weights[key] if key in of_weights else torch.zeros_like(self._weights[key]) for key in keys}
        with team.talking():
            team.tell(messages.Deliver(), self._helpers)
            for rank, answer in answers.items():
                received = team.wire.receive([form.empty(team.wire.device) for form in answer.forms.values()], rank)
                add(rank, dict(zip(answer.forms, received, strict=True)))
            team.tell(messages.Reduce(keys))
            team.wire.reduce(list(sums.values()))
        return [*map(wholes.get, range(len(self._forms))), *map(sums.get, self._weights)]

    def _backward_alone(self, pulls: dict[int, Tensor], leaves: tuple[Tensor, ...]) -> list[Tensor | None]:
        """Make the whole call again, here, with the model as it was."""
        creates_graph, device, count = torch.is_grad_enabled(), self._team.wire.device, len(self._forms)
        if self._verdict.draws and creates_graph:
            raise RuntimeError(
                f"A divided call of {type(self._subject.model).__name__} made random draws, so it has no gradient of a "
                "gradient. Write create_graph=True in the launched code itself, and such calls aren't divided."
            )
        if self._verdict.draws:
            note("One step's gradient was computed again on rank 0, with new random draws.")
        with self._request.conditions.in_force(device):
            # Views, so that an input that was computed from a weight doesn't count for that weight here too.
            starts = [each.view_as(each) for each in leaves]
            tensors = {**self._model.tensors, **dict(zip(self._weights, starts[count:], strict=True))}
            tensors.update({key: tensors[key].clone() for key in self._verdict.statistics})
            model, namespace = self._model.rebuilt(tensors, device)
            args, kwargs = unflatten(self._subject.arguments, starts[:count], namespace)
            outputs = flatten(model(*args, **kwargs), namespace)[1]
        roots, trained = [outputs[at] for at in pulls], [each for each in starts if each.requires_grad]
        found = iter(torch.autograd.grad(roots, trained, list(pulls.values()), None, creates_graph, allow_unused=True))
        return [next(found) if each.requires_grad else None for each in starts]


@contextlib.contextmanager
def _on_cores(count: int) -> Iterator[None]:
    """Between divided calls the helpers rest, and rank 0 has their cores too."""
    usual = torch.get_num_threads()
    torch.set_num_threads(min(usual, count))
    try:
        yield
    finally:
        torch.set_num_threads(usual)


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, call: DividedCall, outputs: list[Tensor], trained: list[bool], *leaves: Tensor) -> Any:
        saved.call = call
        saved.save_for_backward(*leaves)
        saved.set_materialize_grads(False)
        saved.mark_non_differentiable(
            *(each for each, is_trained in zip(outputs, trained, strict=True) if not is_trained)
        )
        return tuple(outputs)

    @staticmethod
    def backward(saved: Any, *pulls: Tensor | None) -> Any:
        given = {at: pull for at, pull in enumerate(pulls) if pull is not None}
        gradients = saved.call.backward(given, saved) if given else [None] * (len(saved.needs_input_grad) - 3)
        return None, None, None, *gradients


_join: Callable[..., Any] = _Joined.apply
