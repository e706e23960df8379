"""Make models and optimizers plain and whole for the way back, and afterwards as they were.

Shards travel by way of the notebook, not the process group, which an error or an interrupt leaves unusable.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nblaunch.errors import PeerLeft
from nblaunch.ranks import collectives, context
from nblaunch.shipping.rules import kind
from nblaunch.training.normalization import SharedStatistics
from nblaunch.training.parameters import Slot

_SPLITTERS = ("torch_xla", "torch.distributed.fsdp", "torch.distributed.optim")
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks")
_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_load_state_dict_post_hooks")


def _is_shard(value: Any) -> bool:
    if kind(type(value)) != "torch.DTensor":
        return False
    return [str(placement) for placement in value.placements] == [
        "S(0)"
    ] and value.device_mesh.size() == context.world_size()


def _is_zero(optimizer: object) -> bool:
    return kind(type(optimizer)) == "torch.ZeroRedundancyOptimizer"


def slots_of(objects: Iterable[object]) -> dict[Slot, nn.Parameter]:
    """Taken on arrival, it says which parameter of the notebook's a later stand-in stands for."""
    modules = (each for each in objects if isinstance(each, nn.Module))
    return {(module, name): each for module in modules for name, each in module._parameters.items() if each is not None}


class _Training:
    """The models and optimizers within reach, in an order that is the same on every rank."""

    def __init__(self, objects: Iterable[object]) -> None:
        found = [each for each in objects if isinstance(each, (nn.Module, Optimizer))]
        roots = [each for each in found if isinstance(each, nn.Module)]
        self.modules = list({id(module): module for root in roots for module in root.modules()}.values())
        optimizers = [vars(each).get("sharded", each) for each in found if isinstance(each, Optimizer)]
        self.optimizers: list[Any] = list({id(each): each for each in optimizers}.values())
        for module in self.modules:
            if hasattr(type(module), "reshard"):  # FSDP leaves a root unsharded after a forward pass
                module.reshard()  # type: ignore[operator]
        self.slots = slots_of(self.modules)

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
def plain_and_whole(
    objects: Iterable[object], originals: dict[Slot, nn.Parameter], needed: bool, wanted: bool
) -> Iterator[None]:
    """Every rank enters. Those that have something to send back get the others' shards."""
    if not wanted:
        yield
        return
    me = context.current()
    assert me
    could_be_split = me.prepared_models or any(name in sys.modules for name in _SPLITTERS)
    training = _Training(chain(me.prepared_models, objects) if could_be_split else ())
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


def _join(training: _Training, parts: list[Any], originals: dict[Slot, nn.Parameter], edits: _Edits) -> None:
    whole = {
        shard: torch.cat([tensors[index] for tensors, _ in parts]) for index, shard in enumerate(training.shards())
    }
    successors: dict[torch.Tensor, nn.Parameter] = {}
    for slot, parameter in training.slots.items():
        if parameter not in successors and (parameter in whole or parameter.device.type == "xla"):
            successors[parameter] = _plain_parameter(parameter, originals.get(slot), whole)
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
    if any(kind(type(each)) == "torch.DTensor" for each in module._parameters.values()):
        return  # sharded in a way that we can't join, and so it stays behind
    if kind(type(module).__bases__[0]) == "torch.FSDPModule":
        edits.set_class(module, type(module).__bases__[1])
    if isinstance(module, SharedStatistics):
        edits.set_class(module, module.plain)
    if marks := [name for name in vars(module) if "fsdp" in name or "__composable_api" in name]:
        edits.set_items(vars(module), {name: value for name, value in vars(module).items() if name not in marks})
        tables = [vars(module)[name] for name in (*_HOOK_TABLES, *_HOOK_FLAGS)]
        fsdps = {
            key
            for table in tables
            for key, hook in table.items()
            if "fsdp" in str(getattr(getattr(hook, "hook", hook), "__module__", ""))
        }
        for table in tables:
            edits.set_items(table, {key: hook for key, hook in table.items() if key not in fsdps})


def _consolidate(sharded: Any, states_by_rank: list[list[Any]], edits: _Edits) -> None:
    if plain := vars(sharded).get("plain"):
        states = zip(_parameters_of(sharded), zip(*states_by_rank, strict=True), strict=True)
        edits.set_items(plain.state, {parameter: state for parameter, each in states for state in each if state})
        redirected = ("step", "state_dict", "sharded")
        edits.set_items(
            vars(plain), {**{k: v for k, v in vars(plain).items() if k not in redirected}, **sharded.replaced}
        )
