"""The options of a launch, defined once for keywords and for flags."""

from __future__ import annotations

import difflib
import operator
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from nblaunch.errors import OptionError, wrong_call

MOST_RANKS = 128
MOST_FOLDS = 100_000
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

Parser = Callable[[Any], Any]


def _whole(least: int, most: int) -> Parser:
    def parse(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = None
        if number is None or isinstance(value, bool) or not least <= number <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return number

    return parse


def _one_of(*choices: str, **synonyms: str) -> Parser:
    def parse(value: Any) -> str:
        word = str(getattr(value, "value", value)).lower()
        if word not in choices and word not in synonyms:
            raise ValueError("one of " + ", ".join(map(repr, choices)))
        return synonyms.get(word, word)

    return parse


def _seconds(value: Any) -> float:
    try:
        if isinstance(value, str) and (spelled := re.fullmatch(r"([\d.]+) ?(s|m|min|h|d)", value.lower())):
            value = float(spelled[1]) * _SECONDS[spelled[2][0]]
        seconds = value.total_seconds() if hasattr(value, "total_seconds") else float(value)
    except (TypeError, ValueError):
        seconds = 0
    if not seconds > 0:
        raise ValueError("a positive number of seconds, or like '90m' or '2h'")
    return float(seconds)


def _device_ids(value: Any) -> tuple[int, ...]:
    words = value.strip("[]()").replace(",", " ").split() if isinstance(value, str) else value
    texts = [str(word).removeprefix("cuda:") for word in words] if isinstance(words, Iterable) else []
    if not texts or not all(text.isdecimal() for text in texts) or len(set(texts)) < len(texts):
        raise ValueError("a list of different device ids, such as [0, 1]")
    return tuple(map(int, texts))


def _variables(value: Any) -> dict[str, str]:
    if isinstance(value, list) and all(isinstance(word, str) and "=" in word for word in value):
        value = dict(word.split("=", 1) for word in value)
    if not isinstance(value, Mapping) or any(text is None for text in value.values()):
        raise ValueError("a mapping from names to values (as a flag, NAME=VALUE), none of them None")
    variables = {str(name): str(text) for name, text in value.items()}
    if any(not name or "=" in name or "\0" in name + text for name, text in variables.items()):
        raise ValueError("made of names without '=' and values without NUL")
    return variables


def _settings(value: Any) -> dict[str, str]:
    return _variables(value.split(",") if isinstance(value, str) else value)


def _hosts(value: Any) -> tuple[str, ...]:
    hosts = value.replace(",", " ").split() if isinstance(value, str) else value
    if (
        not isinstance(hosts, (list, tuple))
        or not hosts
        or not all(re.fullmatch(r"[^\s-]\S*", str(each)) for each in hosts)
    ):
        raise ValueError("a list of the names that you give to ssh, such as ['gpu1', 'me@gpu2']")
    return tuple(map(str, hosts))


def _slurm(value: Any) -> tuple[str, ...] | None:
    if not isinstance(value, (bool, str)):
        raise ValueError("True, or Slurm's options such as '--nodes=2 --partition=gpu'")
    return tuple(shlex.split(value)) if isinstance(value, str) else () if value else None


def _folder(value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise ValueError("the path of a folder")
    return os.path.abspath(os.path.expanduser(value))


def _option(default: Any, parse: Parser, flag_help: str | None = None, metavar: str | None = None) -> Any:
    return field(default=default, metadata={"parse": parse, "help": flag_help, "metavar": metavar})


@dataclass(frozen=True, repr=False)  # no repr, because `env` holds secrets
class Options:
    # In the order of accelerate's parameters, which may be passed by position.
    num_processes: int | None = _option(None, _whole(1, MOST_RANKS), "how many ranks to run", "N")
    mixed_precision: str = _option("no", _one_of("no", "fp16", "bf16", "fp8"), "no, fp16, bf16 or fp8", "MODE")
    use_port: int = _option(0, _whole(0, 65535), "the store's port; by default a free one", "PORT")
    master_addr: str = _option("127.0.0.1", str, "the first machine's address", "ADDRESS")
    node_rank: int = _option(0, _whole(0, 65535), "which of the machines this is, from 0", "N")
    num_nodes: int = _option(1, _whole(1, 65535), "how many machines each run this launch", "N")
    rdzv_backend: str = _option("static", _one_of("static", "c10d"), "c10d numbers machines as they come", "KIND")
    rdzv_endpoint: str = _option("", str, "in place of the address and port", "HOST:PORT")
    rdzv_conf: dict[str, str] | None = _option(None, _settings, "timeout=S: how long to wait for machines", "KEY=VALUE")
    rdzv_id: str = _option("none", str, "tells this job from others that meet in the same place", "NAME")
    max_restarts: int = _option(0, _whole(0, 10_000), "start the ranks again after a failure, up to N times", "N")
    monitor_interval: float = _option(0.1, _seconds)
    log_line_prefix_template: str | None = _option(None, str, "the prefix of text output, with ${rank}", "TEXT")

    accelerator: str = _option(
        "auto", _one_of("auto", "cpu", "cuda", "tpu", gpu="cuda", xla="tpu"), "auto, cpu, cuda or tpu", "KIND"
    )
    devices: tuple[int, ...] | None = _option(None, _device_ids, "which devices to use, such as 0,1", "IDS")
    start_method: str | None = _option(
        None, _one_of("forkserver", "spawn", "fork"), "forkserver, spawn or fork", "METHOD"
    )
    env: dict[str, str] | None = _option(None, _variables, "a variable for the ranks alone", "NAME=VALUE")
    timeout: float | None = _option(None, _seconds, "stop the run after this many seconds, or 90m, 2h", "S")
    log_dir: str | None = _option(None, _folder, "keep the ranks' logs under this folder", "DIR")
    debug: bool = _option(False, bool, "open pdb in the frame that fails")
    mode: str = _option("auto", _one_of("auto", "divide", "each"))
    hosts: tuple[str, ...] | None = _option(None, _hosts, "run on these machines, through ssh", "A,B")
    slurm: tuple[str, ...] | None = _option(None, _slurm, "run in this Slurm allocation, or get one", "OPTIONS")
    rdzv_dir: str | None = _option(None, _folder, "a shared folder in which machines meet", "DIR")

    def __post_init__(self) -> None:
        if self.node_rank >= self.num_nodes:
            raise OptionError(f"node_rank ({self.node_rank}) must be less than num_nodes ({self.num_nodes}).")
        if (self.hosts is not None) + (self.slurm is not None) + (self.num_nodes > 1) > 1:
            raise OptionError("Give only one of hosts, slurm and num_nodes.")
        if self.num_nodes > 1 and self.max_restarts:
            raise OptionError("max_restarts can't restart machines that were started separately. Use hosts or slurm.")

    @property
    def is_remote(self) -> bool:
        return self.hosts is not None or self.slurm is not None


@dataclass(frozen=True)
class FoldOptions:
    num_workers: int | None = _option(None, _whole(1, MOST_RANKS), "with --folds: how many at a time", "N")
    ranks_per_fold: int = _option(1, _whole(1, MOST_RANKS), "with --folds: how many ranks each has", "N")
    retries: int = _option(0, _whole(0, 10_000), "with --folds: how often to run a failed one again", "N")
    resume: str | None = _option(None, _folder, "with --folds: save each here, and run only those missing", "DIR")


NAMES = tuple(option.name for option in fields(Options))
FOLD_NAMES = tuple(option.name for option in fields(FoldOptions))
POSITIONAL_NAMES = NAMES[: NAMES.index("accelerator")]


def parse_options(given: Mapping[str, Any]) -> Options:
    return Options(**_parsed(given, Options))


def split_fold_options(given: Mapping[str, Any]) -> tuple[FoldOptions, dict[str, Any]]:
    """The folds' own options, and the rest."""
    for name, instead in {"num_processes": "num_workers or ranks_per_fold", "max_restarts": "retries"}.items():
        if given.get(name) is not None:
            raise OptionError(f"With folds, use {instead} in place of {name}.")
    if given.get("num_nodes") not in (None, 1, "1"):
        raise OptionError("To spread folds over machines, use hosts or slurm in place of num_nodes.")
    if given.get("use_port"):
        raise OptionError("Folds run side by side, so they can't share use_port.")
    own = {name: value for name, value in given.items() if name in FOLD_NAMES or name not in NAMES}
    return FoldOptions(**_parsed(own, FoldOptions)), {name: value for name, value in given.items() if name not in own}


def _parsed(given: Mapping[str, Any], definition: type[Options | FoldOptions]) -> dict[str, Any]:
    """Check and normalize what the user passed. None stands for the default."""
    parsers = {option.name: option.metadata["parse"] for option in fields(definition)}
    parsed = {}
    for name, value in given.items():
        if name not in parsers:
            raise wrong_call(f"There is no option {name!r}. {suggestion(name, dict.fromkeys([*parsers, *NAMES]))}")
        try:
            if value is not None:
                parsed[name] = parsers[name](value)
        except ValueError as expected:
            got = "" if name == "env" else f", not {value!r}"
            raise OptionError(f"{name} must be {expected}{got}.") from None
    return parsed


def suggestion(typed: str, known: Iterable[str]) -> str:
    choices = list(known)
    close = difflib.get_close_matches(typed, choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"The options are {', '.join(choices)}."
