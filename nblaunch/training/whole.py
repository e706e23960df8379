"""Make models and optimizers plain and whole for the way back, and afterwards as they were.

Shards travel by way of the notebook, not the process group, which an error or an interrupt leaves unusable.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nblaunch.errors import PeerLeft
from nblaunch.ranks import collectives, context
from nblaunch.shipping.arrays import gradient
from nblaunch.shipping.rules import kind
from nblaunch.training.internals import FORWARD_HOOKS
from nblaunch.training.normalization import SharedStatistics
from nblaunch.training.parameters import Slot

_HOOK_TABLES = (*FORWARD_HOOKS, "_state_dict_pre_hooks", "_load_state_dict_pre_hooks")
_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_load_state_dict_post_hooks")
_SHARDERS = ("torch.distributed.fsdp", "torch.distributed.tensor")
_SHARDERS_MARK = re.compile("_is_fsdp_managed_module|_fsdp_use_orig_params|__composable_api|_distribute_module_applied")
_JOINABLE_PLACEMENT = re.compile(r"S\(\d+\)|R|P|P\(sum\)")  # a shard, a replica, or a term of a sum


def _is_distributed(value: object) -> bool:
    return kind(type(value)) == "torch.DTensor"


def _is_shard(value: Any) -> bool:
    """Whether the ranks' parts of it can be joined."""
    if not _is_distributed(value) or value.device_mesh.mesh.tolist() != list(range(context.world_size())):
        return False
    return _JOINABLE_PLACEMENT.fullmatch(str(value.placements[0])) is not None


def _joined(shard: Any, parts: list[torch.Tensor]) -> torch.Tensor:
    (placement,) = shard.placements
    if placement.is_shard():
        return torch.cat([part for part in parts if part.numel()] or parts, placement.dim)
    return parts[0] if placement.is_replicate() else functools.reduce(torch.add, parts)


def _is_sharded(tensor: torch.Tensor) -> bool:
    return _is_distributed(tensor) or hasattr(tensor, "_fsdp_flattened")


def is_stand_in(tensor: torch.Tensor) -> bool:
    """FSDP, tensor parallelism and XLA train new objects, and leave the model's own parameters as they were."""
    return _is_sharded(tensor) or tensor.device.type == "xla"


def _is_zero(optimizer: object) -> bool:
    return kind(type(optimizer)) == "torch.ZeroRedundancyOptimizer"


def slots_of(objects: Iterable[object]) -> dict[Slot, nn.Parameter]:
    modules = (each for each in objects if isinstance(each, nn.Module))
    return {(module, name): each for module in modules for name, each in module._parameters.items() if each is not None}


def parts_of(owners: Iterable[nn.Module | Optimizer]) -> Iterator[object]:
    """All that training changes in these. An optimizer's parameters aren't its own."""
    for each in owners:
        if isinstance(each, Optimizer):
            states = list(each.state.values())
            yield from (each, each.state, *states, *(value for state in states for value in state.values()))
            yield from (part for group in each.param_groups for part in (group, group["params"]))
        else:
            tables = [vars(each).get(name) for name in _module_tables()]
            yield from (each, *tables, *(part for tensor in _tensors_of(each) for part in (tensor, gradient(tensor))))


@functools.cache
def _module_tables() -> list[str]:
    return [name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))]


def _tensors_of(owner: nn.Module | Optimizer) -> list[torch.Tensor]:
    if isinstance(owner, Optimizer):
        return _parameters_of(owner)
    return [*owner.parameters(recurse=False), *owner.buffers(recurse=False)]


class Training:
    """The models and optimizers among some objects, in an order that is the same on every rank."""

    def __init__(self, objects: Iterable[Any]) -> None:
        # An object whose constructor failed has no tables.
        found = [each for each in objects if issubclass(type(each), (nn.Module, Optimizer))]
        roots = [each for each in found if isinstance(each, nn.Module) and hasattr(each, "_parameters")]
        self.modules = list({id(module): module for root in roots for module in root.modules()}.values())
        self._given = [each for each in found if isinstance(each, Optimizer) and hasattr(each, "param_groups")]
        optimizers = (vars(each).get("sharded", each) for each in self._given)
        self.optimizers: list[Any] = list({id(each): each for each in optimizers}.values())

    @functools.cached_property
    def slots(self) -> dict[Slot, nn.Parameter]:
        return slots_of(self.modules)

    def _holding(self, is_sought: Callable[[torch.Tensor], bool]) -> list[Any]:
        """The modules that have such a tensor at any depth, with their other layers, and the optimizers of one."""
        owners: list[Any] = [*self.modules, *self._given]
        holders = {id(each) for each in owners if any(map(is_sought, _tensors_of(each)))}
        models = [each for each in self.modules if holders and not holders.isdisjoint(map(id, each.modules()))]
        layers = {id(layer): layer for model in models for layer in model.modules()}
        return [*layers.values(), *(each for each in self._given if id(each) in holders or "sharded" in vars(each))]

    def sharded(self) -> list[Any]:
        return self._holding(_is_sharded)

    def stand_ins(self) -> list[Any]:
        return self._holding(is_stand_in)

    def replicated(self, prepared: Iterable[nn.Module]) -> list[Any]:
        """Those of which the ranks hold replicas or shards, so that one rank can speak for all."""
        wrapped = (each for each in self.modules if isinstance(each, nn.parallel.DistributedDataParallel))
        layers = [layer for model in (*prepared, *wrapped) for layer in model.modules()]
        parameters = {id(each) for layer in layers for each in layer.parameters(recurse=False)}
        optimizers = (each for each in self._given if not parameters.isdisjoint(map(id, _parameters_of(each))))
        return [*layers, *optimizers, *self.stand_ins()]

    def shards(self) -> list[Any]:
        parameters = list(dict.fromkeys(self.slots.values()))
        states = (each.state.get(parameter, {}) for each in self.optimizers for parameter in _parameters_of(each))
        tensors = [
            *parameters,
            *(each.grad for each in parameters),
            *(value for each in states for value in each.values()),
        ]
        return list(filter(_is_shard, tensors))

    def own_part(self) -> tuple[list[Any], list[Any]]:
        states = [
            [each.optim.state.get(parameter) for parameter in _parameters_of(each)]
            for each in filter(_is_zero, self.optimizers)
        ]
        return [shard.to_local().detach() for shard in self.shards()], states


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _Edits(contextlib.ExitStack[None]):
    def set_class(self, target: object, cls: type) -> None:
        self.callback(setattr, target, "__class__", type(target))
        target.__class__ = cls

    def set_list(self, target: list[Any], items: list[Any]) -> None:
        self.callback(target.__setitem__, slice(None), list(target))
        target[:] = items

    def set_items(self, mapping: Any, items: dict[Any, Any]) -> None:
        self.callback(_refill, mapping, dict(mapping))
        _refill(mapping, items)


def _refill(mapping: Any, items: dict[Any, Any]) -> None:
    mapping.clear()
    mapping.update(items)


@contextlib.contextmanager
def plain_and_whole(training: Training, originals: dict[Slot, nn.Parameter], needed: bool) -> Iterator[None]:
    """Every rank enters. Those that have something to send back get the others' shards."""
    for module in training.modules:
        if hasattr(type(module), "reshard"):  # FSDP leaves a root unsharded after a forward pass
            module.reshard()  # type: ignore[operator]
    own = training.own_part()
    if any(own):
        collectives.deposit(own)
    with _Edits() as edits:
        parts = [own]
        if any(own) and needed:
            with contextlib.suppress(PeerLeft):
                parts = collectives.collect()
        matching = all(list(map(len, part)) == list(map(len, own)) for part in parts)
        if needed and (not any(own) or (len(parts) == context.world_size() and matching)):
            try:
                _join(training, parts, originals, edits)
            except Exception as error:  # what stays sharded is named, and the rest still comes back
                edits.close()
                context.note(f"The shards couldn't be joined ({type(error).__name__}: {error}).")
        yield


def _join(training: Training, parts: list[Any], originals: dict[Slot, nn.Parameter], edits: _Edits) -> None:
    whole = {
        shard: _joined(shard, [tensors[index] for tensors, _ in parts]) for index, shard in enumerate(training.shards())
    }
    successors: dict[torch.Tensor, nn.Parameter] = {}
    for slot, parameter in training.slots.items():
        if parameter not in successors and (parameter in whole or parameter.device.type == "xla"):
            successors[parameter] = originals[slot] = _plain_parameter(parameter, originals.get(slot), whole)
    for module in training.modules:
        _make_plain(module, successors, edits)
    for index, sharded in enumerate(filter(_is_zero, training.optimizers)):
        _consolidate(sharded, [states[index] for _, states in parts], edits)
    for optimizer in training.optimizers if successors else ():
        for group in optimizer.param_groups:
            edits.set_list(group["params"], [successors.get(each, each) for each in group["params"]])
        for state in optimizer.state.values():
            edits.set_items(
                state, {name: whole.get(each, each) if _is_shard(each) else each for name, each in state.items()}
            )
        edits.set_items(optimizer.state, {successors.get(each, each): state for each, state in optimizer.state.items()})


def _plain_parameter(parameter: Any, original: nn.Parameter | None, whole: dict[Any, torch.Tensor]) -> nn.Parameter:
    def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
        return whole.get(tensor, tensor).detach().cpu()

    plain = nn.Parameter() if original is None or original.shape != parameter.shape else original
    plain.requires_grad_(False).grad = None
    vars(plain).pop("_fsdp_orig_uid", None)
    plain.data = on_cpu(parameter)
    plain.requires_grad_(parameter.requires_grad).grad = None if parameter.grad is None else on_cpu(parameter.grad)
    return plain


def _make_plain(module: nn.Module, successors: dict[Any, nn.Parameter], edits: _Edits) -> None:
    if successors:
        edits.set_items(
            module._parameters, {name: successors.get(each, each) for name, each in module._parameters.items()}
        )
    if any(map(_is_distributed, _tensors_of(module))):
        return  # sharded in a way that we can't join, and so it stays behind
    if kind(type(module).__bases__[0]) == "torch.FSDPModule":
        edits.set_class(module, type(module).__bases__[1])
    if isinstance(module, SharedStatistics):
        edits.set_class(module, module.plain)
    if marks := list(filter(_SHARDERS_MARK.search, vars(module))):
        edits.set_items(vars(module), {name: value for name, value in vars(module).items() if name not in marks})
    tables = [vars(module)[name] for name in (*_HOOK_TABLES, *_HOOK_FLAGS)]
    added = {
        key
        for table in tables
        for key, hook in table.items()
        if str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith(_SHARDERS)
    }
    for table in tables if added else ():
        edits.set_items(table, {key: hook for key, hook in table.items() if key not in added})


def _consolidate(sharded: Any, states_by_rank: list[list[Any]], edits: _Edits) -> None:
    if plain := vars(sharded).get("plain"):
        states = zip(_parameters_of(sharded), zip(*states_by_rank, strict=True), strict=True)
        edits.set_items(plain.state, {parameter: state for parameter, each in states for state in each if state})
        redirected = ("step", "state_dict", "sharded")
        edits.set_items(
            vars(plain), {**{k: v for k, v in vars(plain).items() if k not in redirected}, **sharded.replaced}
        )
