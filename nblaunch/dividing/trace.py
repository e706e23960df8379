"""Record every operation of one run of a model, with its random draws and its pooling of rows taken out."""

from __future__ import annotations

import contextlib
import enum
import sys
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from nblaunch.dividing.messages import Doubt
from nblaunch.dividing.whole_batch import pooled_by

Tensor = torch.Tensor
# Draws that are independent for each element, and the constant that stands for each.
_DRAWS = {"bernoulli": 1, "rand": 0.6, "uniform": 0.6, "exponential": 0.6, "randn": 0.3, "normal": 0.3}
_RATES = ("dropout_p", "dropout", "p")
_ALONG_A_DIMENSION = frozenset(
    {"softmax", "log_softmax", "safe_softmax", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"}
    | {"roll", "flip", "sort", "topk", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add"}
)
_LARGEST_COUNTED = 1e4  # masks hold the lowest number that there is


class Origin(enum.Flag):
    NONE = 0
    ROWS = enum.auto()
    WEIGHTS = enum.auto()
    CHANCE = enum.auto()


@dataclass
class Value:
    """A tensor that an operation gave."""

    operation: str
    shape: tuple[int, ...]
    origin: Origin
    sources: list[int] = field(default_factory=list)
    along: tuple[int, ...] = ()  # the dimensions in which the operation mixes elements
    moments: Tensor | None = None  # for floats: sums that don't depend on the order of the elements


def moments_of(tensor: Tensor) -> Tensor:
    kind = torch.promote_types(tensor.dtype, torch.float32)
    values = tensor.detach().to(kind).nan_to_num().clamp_(-_LARGEST_COUNTED, _LARGEST_COUNTED)
    return torch.stack([values.sum(), values.abs_().sum(), values.square_().sum()]).double()


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for each in values:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, (list, tuple)):
            yield from _tensors_in(each)


class Trace(TorchDispatchMode):
    def __init__(
        self,
        rows: list[Tensor],
        others: list[Tensor],
        steady: list[Tensor],
        answers: list[bool] | None = None,
        measures: bool = True,
    ) -> None:
        """`answers` are what another run's reads gave, so that this one takes the same branches."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.values: list[Value] = []
        self.answers: list[bool] = []
        self.pooled: list[int] = []  # the values that went into batch norm or a loss
        self.statistics: list[Tensor] = []  # batch norm's buffers
        self.written: list[Tensor] = []  # of those that were given
        self.dtypes: set[torch.dtype] = set()
        self.draws, self.flops, self.byte_count = False, 0, 0
        self._replayed, self._measures, self._is_paused = iter(answers or ()), measures, False
        self._by_tensor: Any = WeakIdKeyDictionary()
        self._by_storage: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # its latest writer
        self._given: dict[Any, Tensor] = {}
        # A change to a steady tensor leads to a new check, but the others may be anything next time.
        origins = {
            **dict.fromkeys(others, Origin.WEIGHTS),
            **dict.fromkeys(steady, Origin.NONE),
            **dict.fromkeys(rows, Origin.ROWS),
        }
        for tensor, origin in origins.items():
            self._given[tensor.untyped_storage()] = tensor
            self._add(tensor, Value("an argument", tuple(tensor.shape), origin), writes=False)

    @contextlib.contextmanager
    def recording(self, measures: bool = True) -> Iterator[None]:
        self._measures &= measures

        def read(name: str) -> Any:
            plain = getattr(Tensor, name)
            return lambda tensor, *args, **kwargs: plain(self._refuse_read(tensor), *args, **kwargs)

        readers = {name: read(name) for name in ("tolist", "numpy")}  # which dispatch doesn't see
        with mock.patch.multiple(Tensor, **readers), pooled_by(self), self:
            yield

    def index_of(self, tensor: Tensor) -> list[int]:
        found = self._by_tensor.get(tensor), self._by_storage.get(tensor.untyped_storage())
        return [each for each in found if each is not None]

    def is_given(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._given

    def _origin(self, sources: list[int]) -> Origin:
        origin = Origin.NONE
        for index in sources:
            origin |= self.values[index].origin
        return origin

    def _add(self, tensor: Tensor, value: Value, writes: bool) -> None:
        self._by_tensor[tensor] = len(self.values)
        if writes or tensor.untyped_storage() not in self._by_storage:
            self._by_storage[tensor.untyped_storage()] = len(self.values)
        self.values.append(value)

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return function(*args, **(kwargs or {}))
        schema, name = function._schema, function.overloadpacket.__name__.strip("_")
        given = {**{each.name: value for each, value in zip(schema.arguments, args, strict=False)}, **(kwargs or {})}
        takes_only_the_form = name.startswith("new_") or name.endswith("_like")
        sources = (
            [] if takes_only_the_form else [at for each in _tensors_in(given.values()) for at in self.index_of(each)]
        )
        origin = self._origin(sources)
        if torch.Tag.nondeterministic_seeded in function.tags:
            result, drew = self._without_chance(function, name, given, len(args))
            origin |= (Origin.ROWS | Origin.CHANCE) if drew else Origin.NONE
            self.draws |= drew
        else:
            result = function(*args, **(kwargs or {}))
        targets = [given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        self.written += [self._given[each.untyped_storage()] for each in _tensors_in(targets) if self.is_given(each)]
        if isinstance(result, (bool, int, float, complex)):
            return self._read(result, origin)
        if counter := flop_registry.get(function.overloadpacket):
            self.flops += counter(*args, **(kwargs or {}), out_val=result)
        for tensor in dict.fromkeys(_tensors_in([result, targets])):
            value = Value(name, tuple(tensor.shape), origin, sources, _along(name, given, schema, tensor.ndim))
            if not (function.is_view or "empty" in name):
                self.byte_count += tensor.nbytes
                if tensor.is_floating_point():
                    self.dtypes.add(tensor.dtype)
                    value.moments = moments_of(tensor) if self._measures else None
            self._add(tensor, value, writes=not function.is_view)
        return result

    def _without_chance(self, function: Any, name: str, given: dict[str, Any], positional: int) -> tuple[Any, bool]:
        def call() -> Any:
            names = list(given)
            return function(
                *(given[each] for each in names[:positional]), **{each: given[each] for each in names[positional:]}
            )

        if given.get("generator") is not None:
            raise Doubt("it draws from a generator of its own")
        if (constant := _DRAWS.get(name.removesuffix("_like"))) is not None:
            return call().fill_(constant), True
        rate = next((each.name for each in function._schema.arguments if each.name in _RATES), None)
        if rate is None and "rnn" not in name and "lstm" not in name:
            raise Doubt(f"it draws with `{name}`, which may tie rows together")
        drew = bool(given.get(rate or "")) and given.get("train") is not False
        given.update({rate or "": 0.0} if drew else {})
        return call(), drew

    def _read(self, result: Any, origin: Origin) -> Any:
        if origin is Origin.NONE:
            return result
        # Transformers asks whether a mask is needed at all, and computes the same either way.
        if type(result) is not bool or origin is not Origin.ROWS or not _caller().startswith("transformers."):
            raise Doubt("its code depends on the values in a tensor")
        self.answers.append(next(self._replayed, result))
        return self.answers[-1]

    def _refuse_read(self, tensor: Tensor) -> Tensor:
        self._read(None, self._origin(self.index_of(tensor)))
        return tensor

    def normalize(
        self, input: Tensor, running: tuple[Any, Any], weight: Any, bias: Any, _: float, eps: float
    ) -> Tensor:
        """Each row by itself."""
        self.pooled += self.index_of(input)[:1] or [-1]
        self.statistics += [each for each in running if each is not None]
        shape, values = (-1, *[1] * (input.ndim - 2)), input.to(torch.promote_types(input.dtype, torch.float32))
        output = values * (values.square().mean(list(range(1, input.ndim)), keepdim=True) + 0.1 + eps).rsqrt()
        output = output if weight is None else output * weight.view(shape)
        return (output if bias is None else output + bias.view(shape)).to(input.dtype)

    def total(self, losses: Tensor, _: object) -> Tensor:
        """A constant, with the gradient of their sum."""
        self.pooled += self.index_of(losses)[:1] or [-1]
        self._is_paused = True
        try:
            total = losses.sum() * 0.01
            total = total - total.detach() + 1
        finally:
            self._is_paused = False
        self._add(total, Value("a loss", (), Origin.WEIGHTS), writes=True)
        return total


def _along(name: str, given: dict[str, Any], schema: Any, rank: int) -> tuple[int, ...]:
    if name not in _ALONG_A_DIMENSION or not rank:
        return ()
    defaults = {each.name: each.default_value for each in schema.arguments}
    dims = next({**defaults, **given}[each] for each in ("dim", "dims") if each in defaults)
    return tuple(each % rank for each in ([dims] if isinstance(dims, int) else dims or range(rank)))


def _caller() -> str:
    frame: Any = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith(("torch.", "nblaunch.")):
        frame = frame.f_back
    return str(frame and frame.f_globals.get("__name__"))
