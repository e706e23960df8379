"""Run a script or a module in a rank, as `python` would."""

from __future__ import annotations

import os
import random
import runpy
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from nblaunch.ranks.context import rank
from nblaunch.shipping.work import signature_of


def run_script(target: str, is_module: bool, function: str | None, arguments: list[str]) -> None:
    sys.argv[:] = [target, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.abspath(target)))
    # A script starts unseeded, and so differently on each rank.
    random.seed()
    np.random.seed()
    torch.seed()
    if function:
        entry = getattr(import_module(target) if is_module else _import_file(target), function, None)
        if not callable(entry):
            raise AttributeError(f"{target} has no function {function!r}.")
        required = [each for each in signature_of(entry).parameters.values() if each.default is each.empty]
        takes_index = any(each.kind <= each.POSITIONAL_OR_KEYWORD for each in required)
        entry(*([rank()] if takes_index else []))
    elif is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def _import_file(path: str) -> ModuleType:
    spec = spec_from_file_location(Path(path).stem, path)
    assert spec and spec.loader
    module = module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module
