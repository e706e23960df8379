"""Process-wide settings of the notebook, read there and put in force in a rank."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import resource
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

from nblaunch.modules import is_library


class _Setting(NamedTuple):
    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    is_early: bool = False  # values are loaded by it


def _attribute(module: str, path: str) -> _Setting:
    *parents, name = path.split(".")
    return _Setting(
        module,
        lambda root: functools.reduce(getattr, [*parents, name], root),
        lambda root, value: setattr(functools.reduce(getattr, parents, root), name, value),
    )


def _functions(module: str, getter: str, setter: str) -> _Setting:
    def write(root: Any, value: Any) -> None:
        getattr(root, setter)(**value) if isinstance(value, dict) else getattr(root, setter)(value)

    return _Setting(module, lambda root: getattr(root, getter)(), write)


def _read_warning_filters(_: object) -> list[tuple[Any, ...]]:
    # Categories go by name: importing every library that has registered a filter would take seconds.
    filters: Any = warnings.filters
    return [(action, text, (cls.__module__, cls.__name__), *rest) for action, text, cls, *rest in filters]


def _write_warning_filters(_: object, filters: list[tuple[Any, ...]]) -> None:
    warnings.resetwarnings()
    for action, text, (module, name), *rest in filters:
        if category := getattr(sys.modules.get(module), name, None):
            warnings.filters.append((action, text, category, *rest))  # type: ignore[attr-defined]


def _loggers() -> list[logging.Logger]:
    """Those that differ from a new one."""
    named: list[Any] = list(logging.root.manager.loggerDict.values())
    return [logging.root] + [
        each
        for each in named
        if type(each) is not logging.PlaceHolder
        and (each.level or each.handlers or each.filters or each.disabled or not each.propagate)
    ]


def _read_log_levels(_: object) -> tuple[int, dict[str, tuple[int, bool, bool]]]:
    levels = {logger.name: (logger.level, logger.propagate, logger.disabled) for logger in _loggers()}
    return logging.root.manager.disable, {name: each for name, each in levels.items() if each != (0, True, False)}


def _write_log_levels(_: object, state: tuple[int, dict[str, tuple[int, bool, bool]]]) -> None:
    disabled_up_to, levels = state
    for name, values in levels.items():
        logger = logging.getLogger(name)
        logger.level, logger.propagate, logger.disabled = values
    logging.disable(disabled_up_to)  # also drops the loggers' cached decisions


def _read_plot_style(matplotlib: Any) -> dict[str, Any]:
    defaults = matplotlib.rcParamsDefault
    return {
        key: value
        for key, value in dict.items(matplotlib.rcParams)
        if key not in ("backend", "interactive") and value != dict.get(defaults, key)
    }


def _read_pandas_options(config: Any) -> dict[str, Any]:
    def changed(name: str, default: Any) -> dict[str, Any]:
        value = functools.reduce(dict.__getitem__, name.split("."), config._global_config)
        return {} if value is default or callable(value) or name in config._deprecated_options else {name: value}

    return {
        name: value
        for key, each in config._registered_options.items()
        for name, value in changed(key, each.defval).items()
    }


def _write_pandas_options(config: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        config.set_option(name, value)


def _read_umask(_: object) -> int:
    mask = os.umask(0o077)  # the only way to read it
    os.umask(mask)
    return mask


def _write_file_limit(_: object, soft: int) -> None:
    with contextlib.suppress(ValueError):  # another machine may allow fewer
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def _read_print_options(_: object) -> dict[str, Any]:
    return {name: value for name, value in np.get_printoptions().items() if name not in ("formatter", "override_repr")}


def _read_jax_options(jax: Any) -> dict[str, Any]:
    return {name: value for name, value in jax.config.values.items() if type(value) in (bool, int, float, str)}


def _write_jax_options(jax: Any, options: dict[str, Any]) -> None:
    for name, value in options.items() - _read_jax_options(jax).items():
        if name in jax.config.values:
            jax.config.update(name, value)


def _count_hooks_from(hooks: Any, next_id: int) -> None:
    """Or a new hook would take the place of a shipped one."""
    hooks.RemovableHandle.next_id = max(hooks.RemovableHandle.next_id, next_id)


_SETTINGS = (
    _functions("torch", "get_default_dtype", "set_default_dtype"),
    _functions("torch", "get_float32_matmul_precision", "set_float32_matmul_precision"),
    _functions("torch", "get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    _functions("torch", "is_grad_enabled", "set_grad_enabled"),
    _functions("torch", "is_anomaly_enabled", "set_anomaly_enabled"),
    _Setting("torch", lambda _: torch.get_default_device().type, lambda _, kind: torch.set_default_device(kind)),
    _Setting(
        "torch._tensor_str",
        lambda module: dict(vars(module.PRINT_OPTS)),
        lambda _, options: torch.set_printoptions(**options),
    ),
    *(
        _attribute("torch", f"backends.cudnn.{name}")
        for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    ),
    *(
        _functions("torch.backends.cuda", f"{name}_sdp_enabled", f"enable_{name}_sdp")
        for name in ("flash", "mem_efficient", "math", "cudnn")
    ),
    _functions("torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy"),
    _functions("numpy", "geterr", "seterr"),
    _Setting("numpy", _read_print_options, lambda _, options: np.set_printoptions(**options)),
    _functions("sys", "getrecursionlimit", "setrecursionlimit"),
    _Setting("os", _read_umask, lambda _, mask: os.umask(mask)),
    _Setting("resource", lambda _: resource.getrlimit(resource.RLIMIT_NOFILE)[0], _write_file_limit),
    _Setting("pandas._config.config", _read_pandas_options, _write_pandas_options),
    _Setting(
        "pandas",
        lambda pandas: hasattr(pandas.Series, "progress_apply") or None,
        lambda *_: import_module("tqdm").tqdm.pandas(),
    ),
    _functions("sklearn", "get_config", "set_config"),
    _Setting("matplotlib", _read_plot_style, lambda matplotlib, style: dict.update(matplotlib.rcParams, style)),
    _Setting("torch.utils.hooks", lambda hooks: hooks.RemovableHandle.next_id, _count_hooks_from, is_early=True),
    _Setting("jax", _read_jax_options, _write_jax_options, is_early=True),
    _functions("keras.config", "floatx", "set_floatx")._replace(is_early=True),
    _Setting(
        "keras.config", lambda config: config.dtype_policy().name, lambda config, name: config.set_dtype_policy(name)
    ),
    _Setting(
        "datasets",
        lambda datasets: hasattr(datasets, "is_caching_enabled") and datasets.is_caching_enabled(),
        lambda datasets, is_on: datasets.enable_caching() if is_on else datasets.disable_caching(),
    ),
    _Setting("logging", _read_log_levels, _write_log_levels),
    _Setting("warnings", _read_warning_filters, _write_warning_filters),
)


def _read(setting: _Setting) -> Any:
    # torch refuses to answer through one precision API once the other was used. Assignments travel as patches.
    with contextlib.suppress(RuntimeError):
        return setting.read(sys.modules[setting.module])
    return None


def read_settings() -> dict[int, Any]:
    return {index: _read(setting) for index, setting in enumerate(_SETTINGS) if setting.module in sys.modules}


def read_numeric_settings() -> dict[str, Any]:
    """Those that change what code computes, by a name for the user. A library's is left out at its default."""
    found = {"torch's default dtype": str(torch.get_default_dtype())}
    if (jax := sys.modules.get("jax")) and jax.config.jax_enable_x64:
        found["JAX's precision"] = "x64"
    if (keras := sys.modules.get("keras.config")) and (policy := keras.dtype_policy().name) != "float32":
        found["Keras's dtype policy"] = policy
    with contextlib.suppress(RuntimeError):
        found["torch's matmul precision"] = torch.get_float32_matmul_precision()
    return found


def apply_settings(values: dict[int, Any], only_early: bool = False) -> None:
    """Libraries that the rank hasn't imported are left alone."""
    for index, value in values.items():
        setting = _SETTINGS[index]
        is_due = value is not None and (setting.is_early or not only_early)
        if is_due and setting.module in sys.modules and _read(setting) != value:
            setting.write(sys.modules[setting.module], value)


class LoggerSetup(NamedTuple):
    name: str
    handlers: list[logging.Handler]
    filters: list[Any]
    replaces: bool

    def apply(self) -> None:
        logger = logging.getLogger(self.name)
        logger.handlers = self.handlers if self.replaces else logger.handlers + self.handlers
        logger.filters = self.filters if self.replaces else logger.filters + self.filters


def read_logger_setups() -> list[LoggerSetup]:
    """The notebook's handlers and filters. A library sets up its own again when a rank imports it."""
    setups, is_librarys = [], functools.cache(is_library)
    for logger in _loggers():
        if not (logger.handlers or logger.filters) or logger.name.endswith(("KernelApp", "IPythonApp")):
            continue
        if is_librarys(logger.name.partition(".")[0]):
            handlers = [
                each for each in logger.handlers if isinstance(each, logging.FileHandler) or _is_notebooks(each)
            ]
            setup = LoggerSetup(logger.name, handlers, list(filter(_is_notebooks, logger.filters)), replaces=False)
        else:
            setup = LoggerSetup(logger.name, list(logger.handlers), list(logger.filters), replaces=True)
        if setup.handlers or setup.filters:
            setups.append(setup)
    return setups


def _is_notebooks(value: object) -> bool:
    return getattr(value, "__module__", None) == "__main__"
