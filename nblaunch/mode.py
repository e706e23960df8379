"""Whether launched code runs once, with its models' calls divided, or on each rank."""

from __future__ import annotations

import re
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch

from nblaunch import events
from nblaunch.errors import OptionError
from nblaunch.modules import is_library, source_of
from nblaunch.planning.group import lone_threads
from nblaunch.planning.plan import Plan
from nblaunch.shipping.history import parse_quietly
from nblaunch.shipping.names import code_names
from nblaunch.shipping.patches import users_modules
from nblaunch.shipping.shipment import Shipment
from nblaunch.shipping.work import Call, Cell
from nblaunch.system import usable_cores

_RANK_NAMES = {"rank", "local_rank", "world_size"}
_VARIABLES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT"}
_KNOWS_RANKS = re.compile(
    r"(torch\.distributed|torch_xla)\b.*|torch\..*\bDistributed\w+.*"
    r"|nblaunch\.(.*\.)?(rank|local_rank|world_size|split|barrier|broadcast|gather|all_reduce|rank_zero_first|lock)"
    r"|(accelerate|lightning\w*|pytorch_lightning|transformers|trl)\..*\b(Accelerator|PartialState|Fabric|\w*Trainer)"
)
_MAKES_A_MODEL = re.compile(
    r"torch\.(nn|hub|load|jit)\b.*|(timm|torchvision\.models|fastai|peft|diffusers|transformers)\b.*|.*\.from_pretrained"
)


class Mode(NamedTuple):
    division: events.Division | None
    reason: str = ""

    def __str__(self) -> str:
        return self.reason and f"{'once, divided' if self.division else 'on each rank'}: {self.reason}"


def fixed_mode(plan: Plan, work: Call | Cell) -> Mode | None:
    """If it doesn't depend on the code."""
    options = plan.options
    obstacles = {
        "on several machines": options.is_remote or options.num_nodes > 1,
        "on a TPU": plan.accelerator == "tpu",
        "with --gather": isinstance(work, Cell) and work.gather and work.folds is None,
        "in a function that takes its rank": isinstance(work, Call) and work.takes_index,
    }
    if (obstacle := next((text for text, holds in obstacles.items() if holds), "")) and options.mode == "divide":
        raise OptionError(f"Code can't run once, divided, {obstacle}.")
    if plan.world_size == 1:
        return Mode(None)
    return (
        Mode(None, f"as always {obstacle}" if obstacle else "as asked") if obstacle or options.mode == "each" else None
    )


def choose_mode(plan: Plan, shipment: Shipment) -> Mode:
    own = [(_compiled(module), vars(module)) for module in users_modules(shipment.modules)]
    scopes = [*((code, shipment.namespace) for code in shipment.codes), *own]
    uses = {use for code, namespace in scopes for use in _uses(code, namespace)}
    texts = {text for code, _ in scopes for text in code_names(code).texts}
    is_asked = plan.options.mode == "divide"
    if not is_asked and (sign := _sign_of_ranks(shipment, uses, texts)):
        return Mode(None, f"the code uses {sign}")
    has_model = any(issubclass(cls, torch.nn.Module) for cls in shipment.classes) or any(
        map(_MAKES_A_MODEL.fullmatch, uses)
    )
    if not (is_asked or has_model):
        return Mode(None, "the code has no model")
    devices = len(plan.devices) if plan.accelerator == "cuda" else usable_cores() // (1 + (plan.neighbours or 0))
    division = events.Division(is_asked, devices, lone_threads(plan), "create_graph" in texts)
    return Mode(division, "as asked" if is_asked else "the code has a model, and knows nothing of ranks")


def _sign_of_ranks(shipment: Shipment, uses: set[str], texts: set[str]) -> str | None:
    provided = shipment.work.context_names if isinstance(shipment.work, Cell) else ()
    signs = [
        *sorted(_RANK_NAMES.intersection(provided, shipment.names_read)),
        *sorted(filter(_KNOWS_RANKS.fullmatch, uses)),
        *sorted(_VARIABLES & texts),
        *["shard="] * ("shard" in texts and any(use.endswith(".prepare") for use in uses)),
    ]
    return f"`{signs[0].rpartition('.')[2] if signs[0].startswith('nblaunch.') else signs[0]}`" if signs else None


def _compiled(module: ModuleType) -> CodeType:
    return compile(parse_quietly(source_of(module)), "", "exec", dont_inherit=True)


def _uses(code: CodeType, namespace: dict[str, Any]) -> Iterator[str]:
    """The full names of the modules, functions and classes that the code names, whatever it calls them."""
    names = code_names(code)
    for first, *rest in (chain.split(".") for chain in names.chains):
        value = namespace.get(first)
        if first in names.aliases:
            yield ".".join([names.aliases[first], *rest])
        elif isinstance(value, ModuleType):
            yield ".".join([value.__name__, *rest])
        elif issubclass(type(value), type) or type(value).__name__ == "function":
            for each in getattr(value, "__mro__", [value]):
                if is_library(each.__module__) or each.__module__.startswith("nblaunch"):
                    yield ".".join([each.__module__, each.__name__])
