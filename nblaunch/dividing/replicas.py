"""Keep the helpers' copies of a model as rank 0's is now.

The model is pickled at every call, without its tensors. So whatever its code reads is compared, and nothing is held
that the user's code has let go of.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from nblaunch.dividing.messages import Doubt, Form, Update
from nblaunch.events import Parcel
from nblaunch.modules import is_library
from nblaunch.shipping import patches, rules
from nblaunch.shipping.arrays import extent_of, has_backward_hooks, is_dense
from nblaunch.shipping.memory import Outgoing
from nblaunch.shipping.names import code_names
from nblaunch.shipping.parcel import Reader, write_parcel
from nblaunch.shipping.pickler import Pickled, Pickler
from nblaunch.shipping.placeholders import NAMESPACE, Step, describe
from nblaunch.shipping.settings import apply_settings, read_settings
from nblaunch.system import anonymous_file
from nblaunch.training.internals import forward_hooks

_MOST_PICKLED_BYTES = 64 * 2**20
_MOST_REPLICAS = 1024
_WELL_KNOWN = {"torch", "torchvision", "timm", "transformers", "peft", "numpy", *sys.stdlib_module_names} - {"__main__"}
_TENSORS, _OWN_TENSORS = "__tensors__", "__own_tensors__"  # in a replica's namespace
# Their forward hooks only compute, as for checkpointing or weight norm, and are checked with the rest of the model.
_HOOKING_LIBRARIES = ("torch.nn.utils.", "transformers.", "peft.")


def _has_hooks(module: nn.Module) -> bool:
    is_users = any(
        not str(getattr(hook, "__module__", "")).startswith(_HOOKING_LIBRARIES) for hook in forward_hooks(module)
    )
    return is_users or has_backward_hooks(module)


class _ModelPickler(Pickler):
    def __init__(self, namespace: dict[str, Any], key_of: Callable[[torch.Tensor], int]) -> None:
        self.memory = Outgoing()
        super().__init__(namespace, self.memory.refer, rules.TO_RANKS)
        self._key_of, self.tensors, self.modules = key_of, dict[int, torch.Tensor](), set[str]()
        self._called, self._unused = set[str](), set[CodeType]()

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, nn.Module) and _has_hooks(value):
            raise Doubt(f"a hook on its {type(value).__name__} must see whole batches")
        if isinstance(value, (type, FunctionType, ModuleType)):
            self.modules.add(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if type(tensor) not in (torch.Tensor, nn.Parameter) or not is_dense(tensor) or tensor.is_inference():
            raise Doubt(f"it holds {describe(tensor)} that isn't a plain, dense tensor")
        if not tensor.is_leaf or has_backward_hooks(tensor):
            raise Doubt("it holds a tensor with a hook, or the result of an earlier call")
        self.tensors[key := self._key_of(tensor)] = tensor
        return _find_tensor, (NAMESPACE, key, type(tensor) is nn.Parameter, tensor.requires_grad)

    def reduce_class(self, cls: type) -> Any:
        if issubclass(cls, nn.Module) and cls.__module__ == "__main__":
            self._set_aside_unused_methods(cls)
        return super().reduce_class(cls)

    def _set_aside_unused_methods(self, cls: type) -> None:
        """`fit` may read the whole data set. If it is called after all, the check fails for lack of a name."""
        bases = [base for base in cls.__mro__ if is_library(base.__module__) and "lightning" not in base.__module__]
        own = (item for base in cls.__mro__ if base.__module__ == "__main__" for item in vars(base).items())
        unused = defaultdict[str, list[CodeType]](list)
        for name, method in own:
            unused[name] += [method.__code__] if isinstance(method, FunctionType) else []
        self._called |= {name for name in unused if any(hasattr(base, name) for base in bases)} - {"__init__"}
        while used := [unused.pop(name) for name in (self._called - {"__init__"}) & unused.keys()]:
            self._called.update(name for code in itertools.chain(*used) for name in code_names(code).identifiers)
        self._unused.update(*unused.values())

    def globals_to_carry(self, code: CodeType) -> dict[str, Any]:
        names = code_names(code)
        if code in self._unused:
            return {name: each for name in names.reads if isinstance(each := self.namespace.get(name), ModuleType)}
        self.modules |= names.imports
        self._called |= names.identifiers
        if names.looks_up_data:
            raise Doubt("its code finds variables by computed names")
        return {name: self.namespace[name] for name in names.reads if name in self.namespace and name[:2] != "__"}


def _find_tensor(namespace: dict[str, Any], key: int, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    tensor: torch.Tensor = namespace[_TENSORS][key]
    if _OWN_TENSORS not in namespace:
        return tensor
    # An object of its own on the same memory, since another version of the model may have it frozen.
    own = nn.Parameter(tensor, requires_grad) if is_parameter else tensor.detach().requires_grad_(requires_grad)
    namespace[_OWN_TENSORS][key] = own
    return own


class Description(NamedTuple):
    digest: bytes
    tensors: dict[int, torch.Tensor]  # by key
    has_unknown_code: bool
    pickled: Pickled
    memory: Outgoing

    def parcel(self) -> Parcel:
        return write_parcel({"model": self.pickled}, self.memory, lambda *_: anonymous_file())

    def rebuilt(self, tensors: dict[int, torch.Tensor], device: torch.device) -> tuple[nn.Module, dict[str, Any]]:
        """The model as it was then, around these tensors; and its namespace."""
        namespace: dict[str, Any] = {"__name__": "__main__", _TENSORS: tensors}
        with (parcel := self.parcel()).file:
            model, classes, _ = Reader(parcel, namespace, device=device).load("model")
        namespace.update({cls.__qualname__: cls for cls in classes})
        return model, namespace


def describe_model(
    model: nn.Module, classes: list[type], namespace: dict[str, Any], key_of: Callable[[torch.Tensor], int]
) -> Description:
    """`classes` are the notebook's that its arguments need."""
    pickler = _ModelPickler(namespace, key_of)

    def data_of_own_modules() -> Any:
        modules = patches.users_modules(pickler.modules)
        return list, ([*patches.other_data_of(modules), *patches.held_by_modules(modules)],)

    try:
        pickled = pickler.pickled((model, classes, Step(data_of_own_modules)))
        extents = pickler.memory.extents
        if len(pickled.body) + sum(each.stop - each.start for each in extents) > _MOST_PICKLED_BYTES:
            raise Doubt("it reads much data that isn't in tensors")
        digest = xxhash.xxh3_128_digest(b"".join([pickled.body, *(each.digest() for each in extents)]))
        has_unknown_code = not _WELL_KNOWN.issuperset(str(name).partition(".")[0] for name in pickler.modules)
        return Description(digest, pickler.tensors, has_unknown_code, pickled, pickler.memory)
    except Doubt:
        raise
    except Exception:
        raise Doubt(f"it holds {describe(pickler.latest)}, which can't be sent") from None
    finally:
        pickler.forget()


@dataclass
class _Sent:
    key: int
    form: Form
    version: int = -1
    checksum: object = None  # None while its version keeps saying that it has changed


class Originals:
    """Rank 0's record of what the helpers have."""

    def __init__(self) -> None:
        self._sent: Any = WeakIdKeyDictionary()
        self._keys, self._dropped, self._models = itertools.count(), list[int](), set[bytes]()
        self._settings = read_settings()

    def key_of(self, tensor: torch.Tensor) -> int:
        sent, form = self._sent.get(tensor), Form.of(tensor)._replace(requires_grad=False)
        if sent is None or sent.form != form:
            self._dropped += [sent.key] if sent else []
            sent = self._sent[tensor] = _Sent(next(self._keys), form)
            weakref.finalize(tensor, self._dropped.append, sent.key).atexit = False
        return int(sent.key)

    def update_for(self, model: Description) -> Update:
        """It takes for granted that the update is then sent."""
        changed = {sent.key: sent.form for sent in self._changed(list(model.tensors.values()))}
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        if dropped or len(self._models) >= _MOST_REPLICAS:
            dropped, self._models = dropped or [-1], set()
        models: dict[bytes, Parcel] = {}
        if model.digest not in self._models:
            self._models.add(model.digest)
            models[model.digest] = model.parcel()
        before, self._settings = self._settings, read_settings()
        return Update(
            dropped, changed, models, {key: each for key, each in self._settings.items() if before.get(key) != each}
        )

    def _changed(self, tensors: list[torch.Tensor]) -> list[_Sent]:
        """A write to `.data` leaves the version as it was, so the rest are compared by content."""
        quiet = [each for each in tensors if not each.requires_grad or self._sent[each].version in (-1, each._version)]
        checksums, changed = dict(zip(map(id, quiet), _checksums(quiet), strict=True)), []
        for tensor in tensors:
            sent, checksum = self._sent[tensor], checksums.get(id(tensor))
            changed += [sent] * (checksum is None or checksum != sent.checksum)
            sent.version, sent.checksum = tensor._version, checksum
        return changed

    def forget(self, model: Description, spoiled: Iterable[int]) -> None:
        """A helper's copy of it can no longer be trusted."""
        self._models.discard(model.digest)
        for key in model.tensors.keys() & spoiled:
            self._sent[model.tensors[key]].checksum = None


def _checksums(tensors: list[torch.Tensor]) -> list[object]:
    sums = [_sum_of_words(each) for each in tensors if not each.is_cpu]
    on_device = iter(torch.stack(sums).tolist() if sums else ())  # one wait for them all
    return [extent_of(each).digest() if each.is_cpu else next(on_device) for each in tensors]


def _sum_of_words(tensor: torch.Tensor) -> torch.Tensor:
    data = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    is_aligned = data.numel() % 8 == 0 and data.storage_offset() % 8 == 0
    return (data.view(torch.int64) if is_aligned else data).sum()


class Replica(NamedTuple):
    model: nn.Module
    classes: list[type]
    namespace: dict[str, Any]
    own_modules_data: list[patches.Patch]

    @property
    def tensors(self) -> dict[int, torch.Tensor]:
        return dict(self.namespace[_OWN_TENSORS])


class Replicas:
    """A helper's copies. All versions of a model share its tensors."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.tensors = device, dict[int, torch.Tensor]()
        self._parcels: dict[bytes, tuple[Reader, dict[str, Any]]] = {}
        self._replicas: dict[bytes, Replica] = {}

    def update(self, update: Update) -> list[torch.Tensor]:
        """Returns the tensors that are to be filled."""
        if update.dropped:
            self._replicas.clear()
            self._parcels.clear()
        for key in update.dropped:
            self.tensors.pop(key, None)
        for digest, parcel in update.models.items():
            self._replicas.pop(digest, None)
            with parcel.file:
                namespace = {"__name__": "__main__", _TENSORS: self.tensors, _OWN_TENSORS: {}}
                self._parcels[digest] = Reader(parcel, namespace, device=self._device), namespace
        apply_settings(update.settings)
        self.tensors.update(
            {key: form.empty(self._device) for key, form in update.changed.items() if key not in self.tensors}
        )
        return [self.tensors[key] for key in update.changed]

    def take_up(self, digest: bytes) -> Replica:
        """Make this version the one in force."""
        if digest not in self._replicas:
            reader, namespace = self._parcels.pop(digest)
            model, classes, data = reader.load("model")
            namespace.update({cls.__qualname__: cls for cls in classes})
            self._replicas[digest] = Replica(model, classes, namespace, data)
        replica = self._replicas[digest]
        for patch in replica.own_modules_data:
            patch.apply()
        return replica

    def digest_now(self, digest: bytes) -> bytes:
        replica = self._replicas[digest]
        keys = {id(tensor): key for key, tensor in replica.tensors.items()}
        return describe_model(
            replica.model, replica.classes, replica.namespace, lambda each: keys.get(id(each), -1)
        ).digest
