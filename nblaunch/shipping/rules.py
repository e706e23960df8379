"""One small function for each kind of object that pickle gets wrong or refuses.

Kinds are named as text, so that no library is imported for its rule's sake.
"""

from __future__ import annotations

import fcntl
import functools
import io
import logging
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from nblaunch.modules import running_shell
from nblaunch.shipping.definitions import is_importable
from nblaunch.shipping.memory import Incoming
from nblaunch.shipping.placeholders import MEMORY, Refusal, Unreturned, describe

Rule = Callable[[Any], Any]
Rules = dict[str, Rule]

EITHER_WAY: Rules = {}
TO_RANKS: Rules = {}
TO_SEVERAL_RANKS: Rules = {}
TO_NOTEBOOK: Rules = {}


def kind(cls: type) -> str:
    """`package.Class`, whichever of its modules the package keeps the class in."""
    return f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}"


def rule(table: Rules, *kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(kinds, function))
        return function

    return register


def refuse(table: Rules, way_out: str, *kinds: str) -> None:
    @rule(table, *kinds)
    def refusal(_: object) -> Any:
        raise Refusal(way_out)


def same(value: Any) -> Any:
    return value


def _blank(cls: Any) -> Any:
    return object.__new__(cls)


def _by_attributes(value: object, **replaced: object) -> Any:
    return _blank, (type(value),), {**vars(value), **replaced}


# Python


refuse(
    EITHER_WAY,
    "To keep ranks out of each other's way, use `with nblaunch.lock():`, or create it inside the launched code.",
    *(
        "_thread.lock",
        "_thread.RLock",
        "threading.Condition",
        "threading.Semaphore",
        "multiprocessing.SemLock",
    ),
)
refuse(
    EITHER_WAY,
    "Return the values instead, or share them among ranks with nblaunch.gather().",
    *("queue.Queue", "_queue.SimpleQueue", "multiprocessing.Queue", "multiprocessing.SimpleQueue"),
)
refuse(
    EITHER_WAY,
    "Create it inside the launched code.",
    *(
        "threading.Thread",
        "threading.Event",
        "subprocess.Popen",
        "concurrent.Executor",
        "multiprocessing.Pool",
    ),
    *("multiprocessing.BaseProcess", "multiprocessing._ConnectionBase", "ipywidgets.Widget"),
    *("tempfile._TemporaryFileWrapper", "torch.SummaryWriter", "torch.ProcessGroup", "torch.DeviceMesh"),
)


@rule(EITHER_WAY, "builtins.module")
def _module(module: ModuleType) -> Any:
    return (import_module, (module.__name__,)) if sys.modules.get(module.__name__) is module else NotImplemented


@rule(EITHER_WAY, "_io._IOBase")
def _file(file: Any) -> Any:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    if file.closed:  # what `with open(...) as f` leaves behind
        return _closed_file, (str(getattr(file, "name", "")),)
    if isinstance(file, (io.BytesIO, io.StringIO)):
        return NotImplemented
    raise Refusal("Pass its path, and open it inside the launched code.")


def _closed_file(name: str) -> io.StringIO:
    file = io.StringIO()
    vars(file)["name"] = name
    file.close()
    return file


@rule(EITHER_WAY, "builtins.BaseException")
def _exception(error: BaseException) -> Any:
    # pickle calls cls(*args), which fails for an __init__ that builds its message from other parameters.
    cls = type(error)
    if isinstance(cls.__init__, FunctionType) and not isinstance(cls.__reduce__, FunctionType):
        return _rebuild_exception, (cls, error.args), vars(error)
    return NotImplemented


def _rebuild_exception(cls: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    error = cls.__new__(cls)
    error.args = arguments
    return error


@rule(EITHER_WAY, "weakref.ReferenceType", "builtins.weakref")
def _weak_reference(reference: weakref.ref[Any]) -> Any:
    target = reference()
    if type(reference) is not weakref.ref:
        return NotImplemented
    return _refer_weakly, (set() if target is None else target,)


def _refer_weakly(target: object) -> weakref.ref[Any]:
    return weakref.ref(target)


@rule(EITHER_WAY, "weakref.WeakKeyDictionary", "weakref.WeakValueDictionary")
def _weak_mapping(mapping: Any) -> Any:
    return type(mapping), (), None, None, iter(list(mapping.items()))


@rule(EITHER_WAY, "builtins.dict")
def _attribute_dict(mapping: dict[str, Any]) -> Any:
    # The idiom `self.__dict__ = self`, whose two halves pickle would part.
    if not type(mapping).__dictoffset__ or object.__getattribute__(mapping, "__dict__") is not mapping:
        return NotImplemented
    return _new_attribute_dict, (type(mapping),), None, None, iter(dict.items(mapping))


def _new_attribute_dict(cls: type[dict[str, Any]]) -> dict[str, Any]:
    mapping = dict.__new__(cls)
    object.__setattr__(mapping, "__dict__", mapping)
    return mapping


@rule(EITHER_WAY, "functools._lru_cache_wrapper")
def _cached_function(function: Any) -> Any:
    if is_importable(function):
        return NotImplemented
    attributes = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
    return _cache, (function.__wrapped__, function.cache_parameters()), attributes


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


@rule(EITHER_WAY, "functools.cached_property")
def _cached_property(descriptor: Any) -> Any:
    return type(descriptor), (descriptor.func,), {"attrname": descriptor.attrname}


@rule(EITHER_WAY, "logging.Handler")
def _handler(handler: logging.Handler) -> Any:
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    if isinstance(handler, logging.FileHandler):
        state.update(stream=None, mode="a")  # reopened at the first record, without emptying the file
        if handler.stream and not handler.stream.closed:  # and this one must not write over what the copy adds
            fcntl.fcntl(handler.stream, fcntl.F_SETFL, fcntl.fcntl(handler.stream, fcntl.F_GETFL) | os.O_APPEND)
    return _new_handler, (type(handler),), state


def _new_handler(cls: type[logging.Handler]) -> logging.Handler:
    handler = object.__new__(cls)
    logging.Handler.__init__(handler)
    return handler


@rule(EITHER_WAY, "IPython.InteractiveShell")
def _shell(_: object) -> Any:
    return running_shell, ()


@rule(TO_RANKS, "tempfile.TemporaryDirectory")
def _temporary_folder(folder: object) -> Any:
    return _by_attributes(folder, _finalizer=None)  # the notebook's copy owns the folder


# torch


@rule(TO_RANKS, "torch.device")
def _device(device: torch.device) -> Any:
    return (_own_device, (MEMORY,)) if device.type == "cuda" else NotImplemented


def _own_device(memory: Incoming) -> torch.device:
    return memory.device


@rule(EITHER_WAY, "torch.Optimizer")
def _optimizer(optimizer: torch.optim.Optimizer) -> Any:
    # Its own pickling drops hooks, a subclass's attributes and a scheduler's wrapper around step().
    return _new_optimizer, (type(optimizer),), vars(optimizer), None, None, _set_attributes


def _new_optimizer(cls: type[torch.optim.Optimizer]) -> torch.optim.Optimizer:
    optimizer = object.__new__(cls)
    torch.optim.Optimizer.__setstate__(optimizer, {"defaults": {}})  # makes the class's step() run hooks
    return optimizer


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


@rule(EITHER_WAY, "torch.Module")
def _parametrized_module(module: torch.nn.Module) -> Any:
    parametrized = "parametrizations" in vars(module).get("_modules", ())
    return _by_attributes(module) if parametrized else NotImplemented


@rule(EITHER_WAY, "torch.ScriptModule", "torch.ScriptFunction")
def _scripted(scripted: Any) -> Any:
    saved = scripted.save_to_buffer()
    if not isinstance(scripted, torch.nn.Module):
        return _load_scripted, (saved, {})
    # The tensors also travel as themselves, so that an optimizer built on them still trains the module.
    tensors = {
        **dict(scripted.named_parameters(remove_duplicate=False)),
        **dict(scripted.named_buffers(remove_duplicate=False)),
    }
    return _load_scripted, (saved, tensors)


def _load_scripted(saved: bytes, tensors: dict[str, torch.Tensor]) -> Any:
    module = torch.jit.load(io.BytesIO(saved), map_location="cpu")
    for path, tensor in tensors.items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, module), name, tensor)
    return module


@rule(EITHER_WAY, "torch.OptimizeContext")
def _compiler(context: Any) -> Any:
    from torch._dynamo.eval_frame import innermost_fn

    backend = context.callback
    while inner := getattr(backend, "_torchdynamo_orig_backend", None):
        backend = inner
    return _make_compiler, (innermost_fn(backend), getattr(context, "fullgraph", False), context._dynamic)


def _make_compiler(backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    return import_module("torch._dynamo").optimize(backend, nopython=fullgraph, dynamic=dynamic)


def reduce_compiled(function: FunctionType) -> Any:
    """For a function made by torch.compile: compile the original again."""
    if function.__globals__.get("__name__") == "torch._dynamo.eval_frame" and not is_importable(function):
        closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if "self" in closure and kind(type(context := closure["self"].cell_contents)) == "torch.OptimizeContext":
            return _compile, (context, vars(function)["_torchdynamo_orig_callable"])
    return NotImplemented


def _compile(context: Any, function: Any) -> Any:
    return context(function)


@rule(EITHER_WAY, "torch.DataLoader")
def _loader(loader: Any) -> Any:
    has_workers = vars(loader).get("_iterator") is not None
    return _by_attributes(loader, _iterator=None) if has_workers else NotImplemented


@rule(TO_NOTEBOOK, "torch.DistributedDataParallel")
def _replica(wrapper: Any) -> Any:
    return same, (wrapper.module,)


@rule(TO_NOTEBOOK, "torch.DistributedSampler")
def _distributed_sampler(sampler: Any) -> Any:
    size = len(sampler.dataset)
    return _by_attributes(sampler, num_replicas=1, rank=0, num_samples=size, total_size=size)


refuse(
    TO_NOTEBOOK,
    "Each rank held only a part of it.",
    *("torch.DTensor", "torch.FSDPModule", "torch.FullyShardedDataParallel"),
)


@rule(TO_NOTEBOOK, "torch.ZeroRedundancyOptimizer")
def _sharded_optimizer(sharded: Any) -> Any:
    plain = vars(sharded).get("plain")
    if plain is None or "sharded" in vars(plain):
        raise Refusal
    return same, (plain,)


@rule(TO_NOTEBOOK, "nblaunch.PreparedLoader")
def _prepared_loader(loader: Any) -> Any:
    return same, (loader.plain,)


@rule(TO_RANKS, "torch_xla.MpModelWrapper", "torch_xla.MpSerialExecutor")
def _xla_serializer(holder: object) -> Any:
    return _by_attributes(holder, _lock=import_module("nblaunch").lock())


@rule(TO_NOTEBOOK, "torch_xla.MpDeviceLoader")
def _device_loader(loader: Any) -> Any:
    return same, (loader._loader,)


# Other libraries


@rule(EITHER_WAY, "pandas.NDFrame")
def _frame(frame: object) -> Any:
    # Sealed in a pickle of its own. Frames share blocks lazily, so a write to a block must never travel alone.
    body, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _SealingPickler(body, buffers.append)
    pickler.dump(frame)
    return _unseal, (body.getvalue(), buffers, pickler.outside)


class _SealingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves the notebook's own functions and classes to the pickler around it."""

    def __init__(self, file: io.BytesIO, add_buffer: Callable[[pickle.PickleBuffer], None]) -> None:
        super().__init__(file, 5, add_buffer)
        self.outside: list[object] = []

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, (type, FunctionType)) and not is_importable(value):
            self.outside.append(value)
            return _outside, (len(self.outside) - 1,)
        return NotImplemented


def _outside(index: int) -> Any:
    raise NotImplementedError("_unseal supplies this")


def _unseal(body: bytes, buffers: list[Any], outside: list[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return outside.__getitem__ if (module, name) == (__name__, "_outside") else super().find_class(module, name)

    return Unpickler(io.BytesIO(body), buffers=buffers).load()


@rule(TO_RANKS, "tqdm.tqdm")
def _bar(bar: Any) -> Any:
    return _new_bar, (
        bar.iterable,
        {"total": bar.total, "desc": getattr(bar, "desc", None), "initial": bar.n},
    )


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
    TO_NOTEBOOK,
    "It only works among the ranks that made it.",
    *_KNOW_THEIR_WORLD,
    "accelerate.DataLoaderStateMixin",
)


@rule(TO_NOTEBOOK, *_TRAINERS)
def _trainer(trainer: Any) -> Any:
    # It only works among its ranks, but it may be the only holder of the trained model.
    parts = ("model", "state", "lightning_module", "callback_metrics", "logged_metrics", "global_step")
    return Unreturned, (
        describe(trainer),
        {name: getattr(trainer, name) for name in parts if hasattr(trainer, name)},
    )


@rule(TO_NOTEBOOK, *_PREPARED_BY_ACCELERATE)
def _prepared_by_accelerate(wrapper: Any) -> Any:
    return same, (vars(wrapper).get("scheduler") or wrapper.optimizer,)


@rule(TO_NOTEBOOK, "lightning._FabricModule", "lightning_fabric._FabricModule")
def _prepared_by_fabric(wrapper: Any) -> Any:
    return same, (wrapper.module,)


def process_wide_objects() -> dict[int, tuple[str, str]]:
    """By id, the module and name of objects that a copy must not replace: seeding would miss the copy."""
    names = [("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")]
    found = {id(getattr(sys.modules[module], name)): (module, name) for module, name in names if module in sys.modules}
    return {**found, id(os.environ): ("os", "environ")}
