"""Rules for progress bars and training frameworks."""

from __future__ import annotations

import json
import os
import pkgutil
import sys
from collections.abc import Container
from importlib import import_module
from typing import Any

from nblaunch.shipping.placeholders import Refusal, Unreturned, describe
from nblaunch.shipping.rules.python import append_from_now_on
from nblaunch.shipping.rules.tables import (
    EITHER_WAY,
    TO_NOTEBOOK,
    TO_RANKS,
    TO_SEVERAL_RANKS,
    by_attributes,
    kind,
    refuse,
    rule,
    same,
    set_attributes,
)

LOGURU_CORE = "loguru:logger._core"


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


@rule(EITHER_WAY, "loguru.Core")
def _loguru_core(core: object) -> Any:
    is_the_process_own = core is pkgutil.resolve_name(LOGURU_CORE)
    return (pkgutil.resolve_name, (LOGURU_CORE,)) if is_the_process_own else NotImplemented


@rule(TO_RANKS, "loguru.Handler")
def _loguru_handler(handler: Any) -> Any:
    # With enqueue=True it would hand its lines to a thread of the notebook's.
    state = {name: None if name.startswith("_confirmation") else each for name, each in handler.__getstate__().items()}
    return (
        by_attributes(handler)[0],
        (type(handler),),
        {**state, "_enqueue": False, "_queue": None, "_sink": handler._sink},
    )


@rule(TO_RANKS, "loguru.FileSink")
def _loguru_file(sink: Any) -> Any:
    # It adds to the notebook's file, and leaves rotating and compressing that to the notebook.
    path = sink._file_path.replace("{", "{{").replace("}", "}}") if sink._file_path else sink._path
    if sink._file:
        append_from_now_on(sink._file)
    return _new_loguru_file, (type(sink), path, {**sink._kwargs, "mode": "a"})


def _new_loguru_file(cls: type, path: str, options: dict[str, Any]) -> Any:
    return cls(path, delay=True, **options)


@rule(TO_NOTEBOOK, "datasets.MemoryMappedTable")
def _mapped_table(table: Any) -> Any:
    # Without caching, map() writes to a folder that goes when the rank does.
    datasets = sys.modules["datasets"]
    is_temporary = os.path.basename(os.path.dirname(table.path)).startswith(datasets.config.TEMP_CACHE_DIR_PREFIX)
    return (datasets.table.InMemoryTable, (table.table,)) if is_temporary else NotImplemented


@rule(EITHER_WAY, "accelerate.ConvertOutputsToFp32")
def _mixed_precision_forward(wrapper: object) -> Any:
    return by_attributes(wrapper)


@rule(TO_RANKS, "accelerate.PartialState", "accelerate.AcceleratorState", "accelerate.GradientState")
def _accelerate_state(state: Any) -> Any:
    # All instances of a class share one dict, and the library makes new ones that expect to find it filled.
    return (
        _new_accelerate_state,
        (type(state), dict(sys.modules["accelerate"].PartialState._shared_state)),
        dict(vars(state)),
    )


def _new_accelerate_state(cls: Any, of_the_process: dict[str, Any]) -> Any:
    import_module("accelerate").PartialState._shared_state.update(of_the_process)
    state = object.__new__(cls)
    state.__dict__ = cls._shared_state
    return state


def is_same_tokenizer(tokenizer: Any, state: Any) -> bool:
    """But for padding and truncation, which Transformers sets at each call."""
    if kind(type(tokenizer)) != "tokenizers.Tokenizer" or type(state) is not bytes:
        return False
    one, other = ({**json.loads(each), "padding": 0, "truncation": 0} for each in (tokenizer.__getstate__(), state))
    return one == other


def added_by_preparing(attributes: Container[str]) -> frozenset[str]:
    """Those of a model's attributes that Accelerate put there, and that the plain model is without."""
    wrapper = ("forward", "_original_forward") if "_original_forward" in attributes else ()
    return frozenset(name for name in (*wrapper, "_is_accelerate_prepared") if name in attributes)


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
refuse(TO_NOTEBOOK, "It only works among the ranks that made it.", *_KNOW_THEIR_WORLD)


@rule(TO_NOTEBOOK, "accelerate.DataLoaderStateMixin")
def _accelerate_loader(_: object) -> Any:
    if sys.modules["accelerate"].PartialState._shared_state.get("num_processes") != 1:
        raise Refusal
    return NotImplemented


@rule(TO_RANKS, "accelerate.AcceleratedOptimizer")
def _accelerate_optimizer(wrapper: object) -> Any:
    return *by_attributes(wrapper), None, None, set_attributes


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
