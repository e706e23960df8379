"""The command line: `nblaunch run` and `nblaunch doctor`."""

from __future__ import annotations

import argparse
import functools
import os
import re
import signal
import sys
from typing import Any, NoReturn

import nblaunch
from nblaunch import flags
from nblaunch.errors import LaunchError, OptionError, ShippingError
from nblaunch.run.spare import spare

_USAGE = """usage: nblaunch run [flags] SCRIPT [ARGS...]
       nblaunch run [flags] -m MODULE [ARGS...]
       nblaunch doctor [flags]
       nblaunch --version"""
_SUMMARY = """run     runs a script or a module on every GPU or TPU core, or on N ranks
doctor  says what is here, what a launch would do, and what stands in the way

`nblaunch run --help` lists the flags."""
_SWITCHES = ("--cpu", "--debug", "--standalone", "--module", "--help", "-m", "-h")
# Their value is optional, so the word after them may be the script.
_LOOKS_LIKE_VALUE = {"--tpu": r"\d+", "--gpus": r"[\d, ]+", "--gpu": r"[\d, ]+", "--slurm": r"-\S+[= ].*"}
_COUNTS_BY_WORD = {"auto": None, "gpu": None, "cpu": os.cpu_count()}


def _parser(command: str) -> argparse.ArgumentParser:
    parser = flags.Parser(f"nblaunch {command}", usage=_USAGE.removeprefix("usage: "), allow_abbrev=False)
    flags.add_launch_flags(parser)
    if command == "run":
        parser.add_argument("-m", "--module", action="store_true", help="run a module, as `python -m` does")
        parser.add_argument("--function", "--main-training-function", metavar="NAME", help="import it, and call this")
        parser.add_argument("--standalone", action="store_true", help="as torchrun's, and the default")
    return parser


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our flags, each as one word; and the script with its arguments, untouched."""
    ours = []
    while words and words[0].startswith("-"):
        word, *words = words
        if word == "--":
            break
        word = flags.normalized(word)
        takes_next = word not in _SWITCHES and "=" not in word and (word.startswith("--") or len(word) == 2)
        if takes_next and words and re.fullmatch(_LOOKS_LIKE_VALUE.get(word, "(?!--).*"), words[0], re.DOTALL):
            word = f"{word}={words.pop(0)}"
        ours.append(word)
    return ours, words


def _run(parsed: argparse.Namespace, options: dict[str, Any], words: list[str]) -> None:
    if not words:
        raise OptionError(f"Name a script to run.\n{_USAGE}")
    target, *arguments = words
    if not parsed.module and not os.path.isfile(target):
        raise OptionError(f"There is no script {target!r}.")

    if not any(options.get(name) for name in ("hosts", "slurm", "start_method", "env")):
        spare.refresh({})  # the server imports torch while we do
    from nblaunch.launch import launch_call
    from nblaunch.run.handle import pass_signal_on
    from nblaunch.shipping.work import Call
    from nblaunch.worker.script import run_script

    function = parsed.function or ("_mp_fn" if parsed.tpu and _defines_mp_fn(target, parsed.module) else None)
    run = launch_call(
        {**options, "mode": "each"}, Call(functools.partial(run_script, target, parsed.module, function, arguments)), {}
    )
    stopped_by = signal.SIGINT

    def terminate(*_: object) -> None:
        nonlocal stopped_by
        pass_signal_on(run, stopped_by := signal.SIGTERM)

    signal.signal(signal.SIGTERM, terminate)
    try:
        run.wait()
    except KeyboardInterrupt:
        sys.exit(128 + stopped_by)


def _defines_mp_fn(target: str, is_module: bool) -> bool:
    from importlib.util import find_spec

    spec = find_spec(target) if is_module else None
    with open(spec.origin if spec and spec.origin else target, "rb") as file:
        return re.search(rb"^(def |from .* import .*\b)?_mp_fn\b", file.read(), re.MULTILINE) is not None


def _options(parsed: argparse.Namespace) -> dict[str, Any]:
    if parsed.num_processes in _COUNTS_BY_WORD:
        parsed.accelerator = parsed.accelerator or parsed.num_processes
        parsed.num_processes = _COUNTS_BY_WORD[parsed.num_processes]
    options = flags.launch_options(parsed)
    if options["slurm"] is True:
        from nblaunch.remote.slurm import step_options

        if step := step_options(os.environ):
            return {**step, **{name: value for name, value in options.items() if value is not None and name != "slurm"}}
    return options


def _obey(words: list[str]) -> int:
    if words in (["-h"], ["--help"], ["--version"]):
        print(f"nblaunch {nblaunch.__version__}" if words == ["--version"] else f"{_USAGE}\n\n{_SUMMARY}")
        return 0
    if words[:1] not in (["run"], ["doctor"]):
        raise OptionError(f"The first word must be `run` or `doctor`.\n{_USAGE}")
    ours, rest = _split(words[1:])
    parsed = flags.parse(_parser(words[0]), ours + (rest if words[0] == "doctor" else []))
    sys.path[:] = [os.getcwd(), *sys.path]  # as `python -m` has it
    if words[0] == "run":
        _run(parsed, _options(parsed), rest)
        return 0
    from nblaunch.doctor import doctor

    return 0 if doctor(_options(parsed)) else 1


def main() -> NoReturn:
    try:
        sys.exit(_obey(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (OptionError, ShippingError, LaunchError) as error:
        print(f"nblaunch: {error}", file=sys.stderr)
        code = error.__cause__.code if isinstance(error.__cause__, SystemExit) else None
        sys.exit(code if isinstance(code, int) and code % 256 else 2 if isinstance(error, OptionError) else 1)
