"""The first cell of every generated notebook. It is run as a cell, and never imported."""

import collections
import copy
import dataclasses
import functools
import random
import types
from contextlib import suppress  # noqa: F401

import numpy as np
import pandas as pd
import torch
from sklearn.preprocessing import StandardScaler
from torch import nn

ARRAYS = (np.ndarray, torch.Tensor)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(eq=False)
class Node:
    value: object = None

    def remember(self, value):
        self._private = value


class Slots:
    __slots__ = ("j", "k", "w0", "w1")


class Config:
    k = 1


class Cached:
    """It leaves a part of itself out of its pickle."""

    def __init__(self, value):
        self.value, self._cache = value, {"slow": 1}

    def __getstate__(self):
        return {**vars(self), "_cache": None}


class Table(dict):
    pass


def closure(held):
    def swap(value):
        nonlocal held
        held = value

    return swap


def trainer():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return Pair(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False))


def frame():
    return pd.DataFrame({"n": [1, 2, 3, 4], "x": 0.5, "s": list("abcd")})


def objects(*values):
    array = np.empty(len(values), object)
    for index, value in enumerate(values):
        array[index] = value
    return array


def view(value, n):
    if not isinstance(value, ARRAYS) or not value.ndim:
        return value
    value = value.detach() if isinstance(value, torch.Tensor) else value
    if n % 5 == 3 and type(value) is np.ndarray and value.dtype.kind == "f" and value.flags.writeable:
        return torch.from_numpy(value) if min(value.strides) >= 0 else value.T
    if n % 5 == 4:
        return value[::-1] if isinstance(value, np.ndarray) else value.numpy()
    return value[(slice(1, None), slice(None, None, 2), slice(None, -1), slice(None))[n % 5]]


def part(value, n):
    if isinstance(value, nn.Module):
        parts = [*value.children(), *value.parameters()]
    elif isinstance(value, (dict, Node, Cached, types.SimpleNamespace)):
        entries = value if isinstance(value, dict) else vars(value)
        parts = [each for name, each in entries.items() if name != "_cache"]
    else:
        parts = list(value) if isinstance(value, (list, tuple, collections.deque)) else []
    return parts[n % len(parts)] if parts else view(value, n)


def poke(target, value, n):
    """Change `target` in place, in the n-th way that suits it."""
    key = "jk"[n // 16 % 2]
    if isinstance(target, Pair) and isinstance(target.right, torch.optim.Optimizer):
        ways = [lambda: train(*target), lambda: target.right.zero_grad()]
    elif isinstance(target, tuple):
        ways = [lambda: target and poke(target[n % len(target)], value, n // 2)]
    elif isinstance(target, (list, collections.deque)):
        ways = [lambda: target.append(value), lambda: target.extend([value, n]), target.reverse, target.clear]
        ways += [target.pop, lambda: target.insert(0, value), lambda: target.__setitem__(-1, value)] * bool(target)
    elif isinstance(target, collections.defaultdict):
        ways = [lambda: poke(target[key], value, 0), lambda: setattr(target, "default_factory", dict)]
    elif isinstance(target, dict):
        ways = [lambda: target.update({key: value}), lambda: target.pop(key, None), target.clear]
        ways += [lambda: target.__setitem__(key, target.pop(key, value)), lambda: target.__setitem__(n, value)]
    elif isinstance(target, set):
        ways = [lambda: target.add(n % 3), lambda: target.discard(n % 3)]
    elif isinstance(target, bytearray):
        ways = [lambda: target.append(n % 256), target.reverse]
    elif isinstance(target, (Node, Slots, Cached, types.SimpleNamespace)) or target is Config:
        ways = [lambda: setattr(target, key, value)] * 2
        ways += [lambda: hasattr(target, key) and delattr(target, key)]
    elif isinstance(target, (types.FunctionType, types.MethodType, functools.partial)):
        ways = [lambda: target(value)]
    elif isinstance(target, np.ndarray):
        ways = array_ways(target, value, n)
    elif isinstance(target, torch.Tensor):
        ways = [lambda: target.detach().add_(n), lambda: target.detach()[-1:].fill_(n)] * 2
        ways += [lambda: setattr(target, "data", target.detach() * 2), lambda: target.requires_grad_(n % 2 == 0)]
        ways += [lambda: setattr(target, "grad", torch.ones_like(target))]
    elif isinstance(target, pd.DataFrame):
        ways = [lambda: target.loc.__setitem__((target.index[n % len(target)], "x"), n)]
        ways += [lambda: target.__setitem__(key, float(n)), lambda: target.__setitem__("n", target["n"] / 2)]
        ways += [lambda: target.drop(columns=key, inplace=True, errors="ignore")]
        ways += [lambda: target.sort_values("x", inplace=True, kind="stable")]
    elif isinstance(target, nn.Module):
        ways = [target.eval, target.train, target.zero_grad, lambda: target.requires_grad_(n % 2 == 0)]
        ways += [lambda: target.register_buffer(key, torch.ones(1) * n)]
    elif isinstance(target, torch.optim.Optimizer):
        ways = [lambda: target.param_groups[0].update(lr=1 / (n + 1)), target.state.clear]
    elif isinstance(target, StandardScaler):
        ways = [lambda: target.partial_fit([[n], [1.0]]), lambda: target.set_params(with_mean=False)]
    elif isinstance(target, (np.random.Generator, random.Random)):
        ways = [target.random]
    else:
        return
    ways[n % len(ways)]()


def array_ways(target, value, n):
    if not target.size or not target.flags.writeable:
        return [lambda: None]
    place = np.unravel_index(n % target.size, target.shape)
    if target.dtype == object:
        return [lambda: target.__setitem__(place, value)]
    ways = [lambda: target.__iadd__(n), lambda: target.__setitem__(place, -n)] * 3
    if isinstance(target, np.ma.MaskedArray):
        return [*ways, lambda: target.__setitem__(place, np.ma.masked)]
    ways += [lambda: target.setflags(write=False)]
    return ways + [lambda: setattr(target, "shape", (1, target.size))] * target.flags.c_contiguous


def train(model, optimizer):
    if all(parameter.requires_grad for parameter in model.parameters()):
        model(torch.randn(3, 2)).square().mean().backward()
        optimizer.step()


def fill(target, value, worker, n, appends):
    """Change only this worker's places in `target`, whatever the other worker does."""
    key = f"w{worker}"
    if isinstance(target, tuple) and target:
        fill(target[n % len(target)], value, worker, n, appends)
    elif isinstance(target, (list, collections.deque)) and appends:
        target.append(value)
    elif isinstance(target, collections.defaultdict):
        if appends and target.default_factory is list:
            target["pooled"].append(value)
    elif isinstance(target, dict):
        target[key] = value
    elif isinstance(target, set):
        target.add(key)
    elif isinstance(target, (Node, Slots, Cached, types.SimpleNamespace)) or target is Config:
        setattr(target, key, value)
    elif isinstance(target, pd.DataFrame):
        target.loc[[worker, worker + 2], "x" if n % 2 else "y"] = float(n)
    elif type(target) in ARRAYS:
        array = target.detach().numpy() if isinstance(target, torch.Tensor) else target
        for place in np.ndindex(array.shape) if array.flags.writeable and array.dtype.kind == "f" else ():
            # By address, so that all views agree on whose an element is.
            address = array.ctypes.data + sum(
                index * stride for index, stride in zip(place, array.strides, strict=True)
            )
            if address // array.itemsize % 2 == worker:
                array[place] = n + worker


def fingerprint(*values):
    """The whole graph as a literal: values, which objects are one, and which arrays share memory."""
    met, spans = {}, []

    def of_array(value):
        array = value.detach().numpy() if isinstance(value, torch.Tensor) else value.view(np.ndarray)
        first = array.ctypes.data + sum(min(0, (n - 1) * s) for n, s in zip(array.shape, array.strides, strict=True))
        shared = [(at, first - start) for at, (other, start) in enumerate(spans) if np.shares_memory(array, other)]
        spans.append((array, first))
        content = [of(each) for each in array.flat] if array.dtype == object else repr(array.tolist())
        if isinstance(value, torch.Tensor):
            return content, str(array.dtype), shared, value.requires_grad, of(value.grad)
        mask = np.ma.getmaskarray(value).tolist() if isinstance(value, np.ma.MaskedArray) else None
        return content, str(array.dtype), array.shape, shared, value.flags.writeable, mask

    def content_of(value):
        if isinstance(value, ARRAYS):
            return of_array(value)
        if isinstance(value, pd.DataFrame):
            return repr((value.to_dict("split"), list(map(str, value.dtypes))))
        if isinstance(value, (set, bytearray)):
            return sorted(map(repr, value)) if isinstance(value, set) else list(value)
        if isinstance(value, dict):
            return [(of(key), of(each)) for key, each in value.items()], repr(getattr(value, "default_factory", 0))
        if isinstance(value, (list, tuple, collections.deque)):
            return list(map(of, value))
        if isinstance(value, types.FunctionType):
            return [of(cell.cell_contents) for cell in value.__closure__ or ()]
        if isinstance(value, (types.MethodType, functools.partial)):
            return of(value.__self__ if isinstance(value, types.MethodType) else value.args)
        if isinstance(value, (np.random.Generator, random.Random)):
            return copy.deepcopy(value).random()
        if isinstance(value, Slots) or value is Config:
            return [of(getattr(value, name, "unset")) for name in Slots.__slots__]
        if isinstance(value, torch.optim.Optimizer):
            return of(value.param_groups), of(value.state)
        hidden = "_cache" if isinstance(value, Cached) else "_hook"
        return [(name, of(each)) for name, each in sorted(vars(value).items()) if hidden not in name]

    def of(value):
        if isinstance(value, (int, float, str, np.generic, type(None))):
            return repr(value)
        if id(value) in met:
            return "again", met[id(value)][0]
        if not isinstance(value, (tuple, types.MethodType)):  # equal ones can't be told apart
            met[id(value)] = len(met), value
        is_own_class = type(value) in (Node, Slots, Cached, Table, Pair)
        return type(value).__name__, is_own_class, content_of(value)

    return list(map(of, values))
