"""Rules for progress bars and training frameworks."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from nblaunch.shipping.placeholders import Refusal, Unreturned, describe
from nblaunch.shipping.rules.tables import TO_NOTEBOOK, TO_RANKS, TO_SEVERAL_RANKS, refuse, rule, same


@rule(TO_RANKS, "tqdm.tqdm")
def _bar(bar: Any) -> Any:
    return _new_bar, (bar.iterable, {"total": bar.total, "desc": getattr(bar, "desc", None), "initial": bar.n})


@rule(TO_NOTEBOOK, "tqdm.tqdm")
def _spent_bar(_: object) -> Any:
    return _new_bar, (None, {"disable": True})


def _new_bar(iterable: Any, options: dict[str, Any]) -> Any:
    return import_module("tqdm").tqdm(iterable, **options)


@rule(TO_RANKS, "kaggle_secrets.UserSecretsClient")
def _secrets_client(_: object) -> Any:
    raise Refusal("Secrets need the kernel. Read them in the notebook, and pass them with env={...} (--env).")


_TRAINERS = ("transformers.Trainer", "lightning.Trainer", "pytorch_lightning.Trainer")
_KNOW_THEIR_WORLD = (
    *("accelerate.Accelerator", "accelerate.PartialState", "accelerate.AcceleratorState"),
    *("transformers.TrainingArguments", "lightning.Fabric", "lightning_fabric.Fabric"),
)
_PREPARED_BY_ACCELERATE = ("accelerate.AcceleratedOptimizer", "accelerate.AcceleratedScheduler")

refuse(
    TO_SEVERAL_RANKS,
    "It was set up for one process, so every rank would train alone. Create it inside the launched code.",
    *(*_TRAINERS, *_KNOW_THEIR_WORLD, *_PREPARED_BY_ACCELERATE, "accelerate.DataLoaderStateMixin"),
)
refuse(
    TO_NOTEBOOK, "It only works among the ranks that made it.", *_KNOW_THEIR_WORLD, "accelerate.DataLoaderStateMixin"
)


@rule(TO_NOTEBOOK, *_TRAINERS)
def _trainer(trainer: Any) -> Any:
    # It only works among its ranks, but it may be the only holder of the trained model.
    parts = ("model", "state", "lightning_module", "callback_metrics", "logged_metrics", "global_step")
    return Unreturned, (describe(trainer), {name: getattr(trainer, name) for name in parts if hasattr(trainer, name)})


@rule(TO_NOTEBOOK, *_PREPARED_BY_ACCELERATE)
def _prepared_by_accelerate(wrapper: Any) -> Any:
    return same, (vars(wrapper).get("scheduler") or wrapper.optimizer,)


@rule(TO_NOTEBOOK, "lightning._FabricModule", "lightning_fabric._FabricModule")
def _prepared_by_fabric(wrapper: Any) -> Any:
    return same, (wrapper.module,)
