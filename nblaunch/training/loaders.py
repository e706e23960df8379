"""Loaders that give each rank its part: of every batch for training, or of the batches for split()."""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data

from nblaunch.ranks import collectives, context
from nblaunch.shipping.randomness import read_random_state, restore_random_state
from nblaunch.shipping.rules.pytorch import LOADER_WORKERS
from nblaunch.training import xla

_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_BATCHES_AT_A_TIME = 1024  # of a sampler that has no length


def _block(count: int) -> slice:
    size, larger = divmod(count, context.world_size())
    start = context.rank() * size + min(context.rank(), larger)
    return slice(start, start + size + (context.rank() < larger))


class _Drawn:
    """A sampler's draws as rank 0 makes them, so that ranks agree on them whatever their random state."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self._rank = sampler, context.current()

    def __len__(self) -> int:
        return len(self._sampler)

    def draws(self) -> Iterator[Any]:
        with context.acting_as(self._rank):  # MpDeviceLoader iterates on a thread of its own
            own = iter(self._sampler if context.rank() == 0 else ())
        most = None if isinstance(self._sampler, Sized) else _BATCHES_AT_A_TIME
        while True:
            with context.acting_as(self._rank):
                drawn = collectives.broadcast(list(itertools.islice(own, most)))
            yield from drawn
            if len(drawn) != most:
                return


class _PartOfEachBatch(_Drawn):
    def __iter__(self) -> Iterator[list[Any]]:
        rank, ranks = (self._rank.rank, self._rank.world_size) if self._rank else (0, 1)
        for batch in self.draws():
            size = -(-len(batch) // ranks)
            yield [batch[index % len(batch)] for index in range(rank * size, (rank + 1) * size)]


class _BlockOfBatches(_Drawn):
    def __len__(self) -> int:
        with context.acting_as(self._rank):
            return len(range(len(self._sampler))[_block(len(self._sampler))])

    def __iter__(self) -> Iterator[Any]:
        is_fixed = type(getattr(self._sampler, "sampler", self._sampler)) is data.SequentialSampler
        batches = list(self._sampler if is_fixed else self.draws())
        with context.acting_as(self._rank):
            block = _block(len(batches))
        yield from batches[block]


def _with_sampler(loader: Any, divide: Callable[[Any], _Drawn]) -> Any:
    divided = copy.copy(loader)  # which keeps every option, and a subclass's behaviour
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(divided).update({name: divide(getattr(loader, name)), LOADER_WORKERS: None})
    return divided


class PreparedLoader(data.DataLoader[Any]):
    """Has the attributes of `plain`, which is what comes back to the notebook."""

    def __init__(self, plain: Any, divided: Any) -> None:
        vars(self).update(plain=plain, divided=divided)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("plain"), name)

    def __len__(self) -> int:
        return len(self.divided)

    def __iter__(self) -> Any:
        return iter(_on_device(self.divided))


class _TrainingLoader(PreparedLoader):
    whole_without_gradients = False

    def __iter__(self) -> Any:
        if self.whole_without_gradients and not torch.is_grad_enabled():  # this pass is an evaluation
            return iter(_on_device(self.plain))
        return self._epoch()

    def _epoch(self) -> Iterator[Any]:
        me = context.current()
        assert me
        if me.rank and me.device.type == "xla":
            xla.reseed(me.rank)
        if me.rank and not me.is_thread:
            _reseed(me.rank)
        yield from _on_device(self.divided)
        if not me.is_thread:  # so that what is drawn between epochs, such as a split, is the same everywhere
            restore_random_state(collectives.broadcast(read_random_state()))


def _reseed(rank: int) -> None:
    """Rank 0 draws what a plain cell would. The others get dropout masks and augmentations of their own."""
    seed = hash((int(torch.randint(2**31, (), device="cpu")), rank)) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _on_device(loader: Any) -> Iterable[Any]:
    device = context.device()
    return xla.feed(loader, device) if device.type == "xla" else loader


def _sampler_of(loader: Any) -> Any:
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(batches, "sampler", batches)


def prepare_loader(loader: data.DataLoader[Any], train: bool | None) -> Any:
    if isinstance(loader, PreparedLoader) or not context.current():
        return loader
    sampler, ranks = _sampler_of(loader), context.world_size()
    wanted = isinstance(sampler, _SHUFFLING) if train is None else train
    if not wanted or ranks == 1 or isinstance(sampler, data.DistributedSampler):
        return PreparedLoader(loader, loader) if context.device().type == "xla" else loader
    _refuse_iterable(loader.dataset)
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if loader.batch_sampler is None and not isinstance(batches, data.BatchSampler):
        raise ValueError("This loader has batch_size=None, so there are no batches to divide among the ranks.")
    if (size := getattr(batches, "batch_size", None)) and size < ranks:
        raise ValueError(
            f"A batch of {size} can't be divided among {ranks} ranks. batch_size is that of all ranks together: "
            f"raise it to {ranks} or more."
        )
    divided = _with_sampler(loader, _PartOfEachBatch)
    if context.rank():
        divided.generator = None  # workers' seeds then come from this rank's own random state
    prepared = _TrainingLoader(loader, divided)
    prepared.whole_without_gradients = train is None
    return prepared


def _refuse_iterable(dataset: object) -> None:
    if isinstance(dataset, data.IterableDataset):
        raise ValueError(
            "An iterable dataset has no indices, so it can't be divided without each rank reading all of it. "
            "Have it yield only this rank's items, by nblaunch.rank() and world_size(), equally many on each rank."
        )


def split(items: Any) -> Any:
    """This rank's contiguous block of a sequence, dataset or loader. gather() in rank order restores the whole."""
    if (me := context.current()) is None or me.world_size == 1:
        return items
    me.has_split = True
    if isinstance(items, data.DataLoader):
        plain = items.plain if isinstance(items, PreparedLoader) else items
        _refuse_iterable(plain.dataset)
        return PreparedLoader(plain, _with_sampler(plain, _BlockOfBatches))
    _refuse_iterable(items)
    if isinstance(items, (Mapping, set, frozenset)):
        raise TypeError(f"split() needs items in a sequence, not a {type(items).__name__}. Pass sorted(items).")
    if hasattr(items, "iloc"):
        return items.iloc[_block(len(items))]
    if hasattr(items, "select") and hasattr(items, "column_names"):  # a Hugging Face dataset
        return items.select(range(len(items))[_block(len(items))])
    if isinstance(items, (list, tuple, range, str, bytes, np.ndarray, torch.Tensor)):
        return items[_block(len(items))]
    if hasattr(items, "__getitem__") and isinstance(items, Sized):
        return data.Subset(items, range(len(items))[_block(len(items))])  # type: ignore[arg-type]
    listed = list(items)
    return listed[_block(len(listed))]
