"""Find out, on a helper's copy of a model, whether a call's rows are independent of each other.

Five rows run whole, and then as two and three. Everything that the outputs are computed from must grow with the rows
and add up, or else be the same in all three runs. That finds a tie even behind a gate that is shut for now.
"""

from __future__ import annotations

import contextlib
import io
import math
import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from nblaunch.dividing.messages import Doubt
from nblaunch.dividing.trace import Origin, Trace, Value, moments_of
from nblaunch.dividing.values import blocks, flatten, has_rows, row_count, rows_of, unflatten

Tensor = torch.Tensor
PROBE_ROWS = 5
_WHOLE, _FIRST, _SECOND = range(5), range(2), range(2, 5)
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TENSOR_CORE_TOLERANCE = 5e-3  # a GPU may compute float32 with ten bits


class Output(NamedTuple):
    dim: int | None  # None if every part has the same
    per_row: int = 0


@dataclass
class Verdict:
    """How a call can be divided, and what it costs."""

    dim: int
    skeleton: bytes
    outputs: list[Output]
    draws: bool
    is_repeatable: bool  # a gradient of a gradient makes the call again
    fewest_rows: int
    statistics: set[int]  # the keys of the buffers that batch norm updates
    is_provisional: bool  # all the rows were alike
    tolerance: float
    moments: list[list[float]]  # of the outputs for the first rows, for rank 0 to compare its own with
    answers: list[bool]
    # For the probe:
    elements: int
    flops: int
    byte_count: int
    output_bytes: int
    operations: int
    poolings: int


class Subject(NamedTuple):
    """A model, and the arguments of a call with their tensors taken out."""

    model: torch.nn.Module
    arguments: bytes
    namespace: dict[str, Any]
    tensors: dict[int, Tensor]  # the model's, by key


class Run(NamedTuple):
    rows: range
    trace: Trace
    inputs: list[Tensor]
    skeleton: bytes
    outputs: list[Tensor]


def _probe_of(inputs: list[Tensor], dim: int) -> tuple[list[Tensor], bool]:
    """Five rows that differ from each other as far as possible, and whether any do."""
    count, chance = row_count(inputs, dim), torch.Generator().manual_seed(0)
    with_rows = [
        each.detach().movedim(dim, 0).reshape(count, -1) for each in inputs if has_rows(each.shape, dim, count)
    ]
    floats = any(each.is_floating_point() for each in with_rows)
    distinct = range(count) if floats else sorted(np.unique(with_rows[0].cpu().numpy(), axis=0, return_index=True)[1])
    chosen, probe = torch.tensor([distinct[row % len(distinct)] for row in _WHOLE], device="cpu"), []
    for each in inputs:
        part = each.detach()
        if has_rows(each.shape, dim, count):
            part = part.index_select(dim, chosen.to(each.device))
        if has_rows(each.shape, dim, count) and each.is_floating_point():  # it keeps probabilities between 0 and 1
            noise = torch.rand(part.shape, generator=chance, dtype=torch.float32, device="cpu")
            part = part * 0.75 + (0.25 * noise).to(part)
        probe.append(part.requires_grad_(each.requires_grad))
    return probe, floats or len(distinct) > 1


def _run_traced(subject: Subject, inputs: list[Tensor], dim: int, rows: range, **options: Any) -> Run:
    """It leaves batch norm's counters as they were. Any other write is for the caller to judge."""
    count, own = row_count(inputs, dim), rows_of(inputs, dim, rows)
    with_rows = [part for part, each in zip(own, inputs, strict=True) if has_rows(each.shape, dim, count)]
    others = [*subject.tensors.values(), *(each for each in own if not any(each is one for one in with_rows))]
    steady = [
        each for each in subject.tensors.values() if not (isinstance(each, torch.nn.Parameter) or each.requires_grad)
    ]
    trace, (args, kwargs) = (
        Trace(with_rows, others, steady, **options),
        unflatten(subject.arguments, own, subject.namespace),
    )
    counters = {id(each): (each, each.clone()) for each in _buffers_of_norms(subject) if not each.is_floating_point()}
    torch.clear_autocast_cache()  # or only the first run would show its casts
    before = flatten((args, kwargs), subject.namespace)
    try:
        with torch.compiler.set_stance("force_eager"), _undisturbed(inputs), trace.recording():
            output = subject.model(*args, **kwargs)
    finally:
        for counter, value in counters.values():
            counter.data.copy_(value)
        if written := set(map(id, trace.written)) - counters.keys():
            keys = frozenset(key for key, each in subject.tensors.items() if id(each) in written)
            raise Doubt("it changes a buffer, a weight or an argument in place", keys)
    after = flatten((args, kwargs), subject.namespace)
    if before[0] != after[0] or list(map(id, before[1])) != list(map(id, after[1])):
        raise Doubt("it changes one of its arguments")
    return Run(rows, trace, own, *flatten(output, subject.namespace))


def _buffers_of_norms(subject: Subject) -> list[Tensor]:
    layers = (each for each in subject.model.modules() if hasattr(each, "num_batches_tracked"))
    return [buffer for each in layers for buffer in each.buffers(recurse=False)]


@contextlib.contextmanager
def _undisturbed(inputs: list[Tensor]) -> Iterator[None]:
    def states() -> tuple[Any, Any]:
        return random.getstate(), np.random.get_state(legacy=True)

    before, printed, devices = states(), io.StringIO(), {each.device for each in inputs if each.is_cuda}
    with torch.random.fork_rng(devices), warnings.catch_warnings(), contextlib.redirect_stdout(printed):
        warnings.simplefilter("ignore")
        yield
    (python, numpy), (python_now, numpy_now) = before, states()
    if python != python_now or numpy[2:] != numpy_now[2:] or (numpy[1] != numpy_now[1]).any():
        raise Doubt("it draws from `random` or NumPy")
    if printed.getvalue():
        raise Doubt("it prints")


def check(subject: Subject, inputs: list[Tensor], at_full_size: bool) -> Verdict:
    """Rows are along the first dimension, or else along the second, as recurrent layers have them."""
    try:
        return _check(subject, inputs, 0, at_full_size)
    except Doubt as doubt:
        if not doubt.spoiled and row_count(inputs, 1) > 1:
            with contextlib.suppress(Doubt):
                return _check(subject, inputs, 1, at_full_size)
        raise


def _check(subject: Subject, inputs: list[Tensor], dim: int, at_full_size: bool) -> Verdict:
    if row_count(inputs, dim) < 2:
        raise Doubt("its batch has fewer than two rows")
    probe, is_varied = _probe_of(inputs, dim)
    try:
        whole = _run_traced(subject, probe, dim, _WHOLE)
        parts = [_run_traced(subject, probe, dim, rows, answers=whole.trace.answers) for rows in (_FIRST, _SECOND)]
        trace, tolerance = whole.trace, max((_TOLERANCES.get(each, 1) for each in whole.trace.dtypes), default=0)
        tolerance = max(tolerance, _TENSOR_CORE_TOLERANCE * (probe[0].is_cuda and torch.float32 in trace.dtypes))
        _refuse_ties(whole, parts, tolerance)
        outputs = _layout(whole, parts)
        _compare_outputs(whole, parts, outputs, tolerance)
        costs = (
            trace.flops,
            trace.byte_count,
            sum(each.nbytes for each in whole.outputs),
            len(trace.values),
            len(trace.pooled),
        )
        _compare_gradients(subject, whole, parts, outputs, dim, tolerance)
        if at_full_size and (count := row_count(inputs, dim)) > PROBE_ROWS:
            with torch.no_grad():  # for code that treats some rows or sizes in a way of their own
                small = _run_traced(subject, probe, dim, _WHOLE, measures=False)
                every = range(count), *blocks(count, 2)
                full, *halves = (_run_traced(subject, inputs, dim, rows, answers=small.trace.answers) for rows in every)
            _refuse_other_operations([small, full])
            _refuse_ties(full, halves, tolerance)
            _compare_outputs(full, halves, outputs, tolerance)
    except Doubt:
        raise
    except Exception as error:
        raise Doubt(f"it fails on a part of the batch ({type(error).__name__}: {str(error)[:200]})") from None
    keys = {id(tensor): key for key, tensor in subject.tensors.items()}
    return Verdict(
        dim,
        whole.skeleton,
        outputs,
        trace.draws,
        not trace.draws and len(trace.pooled) == costs[-1],  # a checkpoint updates batch norm in each backward pass
        1 if _takes_one_row(subject, probe, dim, whole, outputs, tolerance) else 2,
        {keys[id(each)] for each in (*trace.statistics, *_buffers_of_norms(subject)) if id(each) in keys},
        not is_varied,
        tolerance,
        _summarize(parts[0]),
        trace.answers,
        sum(each.numel() for each in probe),
        *costs,
    )


def agrees_here(subject: Subject, inputs: list[Tensor], verdict: Verdict) -> bool:
    """Whether this process gets what the helper got for the first rows of the probe."""
    with contextlib.suppress(Exception):
        probe, _ = _probe_of(inputs, verdict.dim)
        own = _summarize(_run_traced(subject, probe, verdict.dim, _FIRST, answers=verdict.answers, measures=False))
        return all(_are_close(*pair, verdict.tolerance) for pair in zip(own, verdict.moments, strict=True))
    return False


def _summarize(run: Run) -> list[list[float]]:
    return [moments_of(each.abs() if each.is_complex() else each).tolist() for each in run.outputs]


def _are_close(one: list[float], other: list[float], tolerance: float) -> bool:
    """For moments: the sum, the sum of sizes and the sum of squares."""
    scales = one[1], one[1], 2 * one[2]
    return all(abs(a - b) <= tolerance * scale + 1e-30 for a, b, scale in zip(one, other, scales, strict=True))


def _growing_dims(runs: list[Run], shapes: list[tuple[int, ...]]) -> list[int] | None:
    """None unless each dimension is fixed or in proportion to the rows."""
    if len(set(map(len, shapes))) > 1:
        return None
    dims = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    per_row = ({shape[dim] / len(run.rows) for run, shape in zip(runs, shapes, strict=True)} for dim in dims)
    return dims if all(len(each) == 1 and each.pop().is_integer() for each in per_row) else None


def _refuse_other_operations(runs: list[Run]) -> None:
    if len({tuple(value.operation for value in run.trace.values) for run in runs}) > 1:
        raise Doubt("what it computes depends on the number of rows")


def _refuse_ties(whole: Run, parts: list[Run], tolerance: float) -> None:
    _refuse_other_operations(runs := [whole, *parts])
    ties: list[str | None] = []  # for each value, the first operation on the way to it that tied rows together
    grows = []
    for values in zip(*(run.trace.values for run in runs), strict=True):
        dims = _growing_dims(runs, [each.shape for each in values])
        inherited = next(filter(None, (ties[index] for index in values[0].sources)), None)
        ties.append(inherited or (None if _is_rowwise(values, dims, tolerance) else values[0].operation))
        grows.append(bool(dims))
    for index in (*(at for each in whole.outputs for at in whole.trace.index_of(each)), *whole.trace.pooled):
        if ties[index]:
            raise Doubt(f"its rows depend on each other, through `{ties[index]}`")
    if not all(index >= 0 and grows[index] for index in whole.trace.pooled):
        raise Doubt("it has a loss or a batch norm over something else than its rows")


def _is_rowwise(values: tuple[Value, ...], dims: list[int] | None, tolerance: float) -> bool:
    whole, first, second = values
    if not math.prod(whole.shape):
        return True
    if dims is None or len(dims) > 1 or (not dims and Origin.ROWS in whole.origin) or set(dims) & set(whole.along):
        return False
    if whole.moments is None or first.moments is None or second.moments is None:
        return True
    others = [first.moments + second.moments] if dims else [first.moments, second.moments]
    return all(_are_close(whole.moments.tolist(), each.tolist(), tolerance) for each in others)


def _layout(whole: Run, parts: list[Run]) -> list[Output]:
    if any(each.skeleton != whole.skeleton for each in parts):
        raise Doubt("a part of its output that isn't a tensor depends on the rows")
    storages = {id(each.untyped_storage()) for each in whole.outputs if each.numel()}
    if any(map(whole.trace.is_given, whole.outputs)) or len(storages) < sum(
        bool(each.numel()) for each in whole.outputs
    ):
        raise Doubt("an output shares its memory with an argument, a weight or another output")
    outputs = []
    for tensors in zip(whole.outputs, *(each.outputs for each in parts), strict=True):
        if (dims := _growing_dims([whole, *parts], [tuple(each.shape) for each in tensors])) is None or len(dims) > 1:
            raise Doubt("the shape of an output depends on the data")
        outputs.append(Output(dims[0], tensors[0].shape[dims[0]] // PROBE_ROWS) if dims else Output(None))
    if all(each.dim is None for each in outputs) and not whole.trace.pooled:
        raise Doubt("no output has a row for each row of its arguments")
    return outputs


def _is_same(one: Tensor, other: Tensor, tolerance: float) -> bool:
    if one.shape != other.shape or not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    size = one.detach().abs().nan_to_num(0, 0, 0).clamp(max=1e4).max().item() if one.numel() else 0
    return torch.allclose(one, other, tolerance, tolerance * size, equal_nan=True)


def _compare_outputs(whole: Run, parts: list[Run], outputs: list[Output], tolerance: float) -> None:
    for (dim, _), expected, *own in zip(outputs, whole.outputs, *(each.outputs for each in parts), strict=True):
        if not all(_is_same(expected, each, tolerance) for each in (own if dim is None else [torch.cat(own, dim)])):
            raise Doubt("its outputs for parts of a batch aren't those for the whole")


def _takes_one_row(
    subject: Subject, probe: list[Tensor], dim: int, whole: Run, outputs: list[Output], tolerance: float
) -> bool:
    """`squeeze()` often doesn't."""
    with contextlib.suppress(Exception), torch.no_grad():
        run = _run_traced(subject, probe, dim, range(1), measures=False)
        expected = (
            each if at is None else each.narrow(at, 0, size)
            for each, (at, size) in zip(whole.outputs, outputs, strict=True)
        )
        return all(_is_same(*pair, tolerance) for pair in zip(expected, run.outputs, strict=True))
    return False


def _compare_gradients(
    subject: Subject, whole: Run, parts: list[Run], outputs: list[Output], dim: int, tolerance: float
) -> None:
    if not (trained := [at for at, each in enumerate(whole.outputs) if each.requires_grad]):
        return
    chance = torch.Generator().manual_seed(0)
    pulls = [
        torch.randn(whole.outputs[at].shape, generator=chance, device="cpu").to(whole.outputs[at]) for at in trained
    ]

    def projections(run: Run) -> Tensor:
        """For each gradient, a number that is linear in it, and its size. The gradients themselves may be large."""
        rows = run.rows
        leaves = [each for each in (*subject.tensors.values(), *run.inputs) if each.requires_grad]
        own = [
            pull
            if (along := outputs[at].dim) is None
            else pull.narrow(along, rows.start * outputs[at].per_row, len(rows) * outputs[at].per_row)
            for at, pull in zip(trained, pulls, strict=True)
        ]
        with torch.compiler.set_stance("force_eager"), run.trace.recording(measures=False):
            gradients = torch.autograd.grad([run.outputs[at] for at in trained], leaves, own, allow_unused=True)
        wholes = [each for each in (*subject.tensors.values(), *whole.inputs) if each.requires_grad]
        return torch.stack([_projection(each, like, dim, rows) for each, like in zip(gradients, wholes, strict=True)])

    expected = projections(whole)
    found = projections(parts[0]) + projections(parts[1])
    limit = 10 * tolerance * (expected[:, 1] + 1e-3 * expected[:, 1].max())
    if not ((expected[:, 0] - found[:, 0]).abs() <= limit).all():
        raise Doubt("its gradients for parts of a batch don't add up to those for the whole")


def _projection(gradient: Tensor | None, whole: Tensor, dim: int, rows: range) -> Tensor:
    if gradient is None:
        return torch.zeros(2, dtype=torch.float64, device="cpu")
    if gradient.is_sparse or gradient.is_complex():
        raise Doubt("it has sparse or complex gradients")
    kind = torch.promote_types(gradient.dtype, torch.float32)
    direction = (
        torch.arange(whole.numel(), dtype=kind, device=gradient.device).mul_(1.7).add_(1).sin_().view(whole.shape)
    )
    if gradient.shape != whole.shape:
        direction = direction.narrow(dim, rows.start, len(rows))
    return torch.stack([(gradient * direction).sum(), gradient.to(kind).norm()]).double().cpu()
