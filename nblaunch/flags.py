"""The launch options as flags, for the magic and for the command line."""

from __future__ import annotations

import argparse
import functools
import re
import shlex
from dataclasses import fields
from typing import Any, NamedTuple, NoReturn

from nblaunch.errors import OptionError
from nblaunch.planning.options import FOLD_NAMES, MOST_FOLDS, NAMES, FoldOptions, Options, suggestion

_ALL = "all"
# Quoted text, or a comment. That starts a word, so `--env COLOUR=#fff` has none.
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")
_OTHER_SPELLINGS = {
    "num_processes": ["-n", "--nproc-per-node"],
    "num_nodes": ["--nnodes"],
    "use_port": ["--master-port"],
}
_SPECIAL: dict[str, dict[str, Any]] = {"env": {"action": "append"}, "slurm": {"nargs": "?", "const": True}}


class MagicLine(NamedTuple):
    options: dict[str, Any]
    out: tuple[str, ...] | None
    gather: tuple[str, ...]
    folds: int | None
    keep: bool
    background: bool
    setup: bool


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{self.prog}: {message}.")


def _add_fields(parser: argparse.ArgumentParser, definition: type[Options | FoldOptions]) -> None:
    for option in fields(definition):
        takes_value = {"metavar": option.metadata["metavar"], **_SPECIAL.get(option.name, {})}
        parser.add_argument(
            *_OTHER_SPELLINGS.get(option.name, []),
            f"--{option.name.replace('_', '-')}",
            dest=option.name,
            default=None,
            help=option.metadata["help"] or argparse.SUPPRESS,
            **({"action": "store_true"} if option.default is False else takes_value),
        )


def add_launch_flags(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--tpu", nargs="?", const=_ALL, metavar="N", help="run on TPU cores")
    where.add_argument("--gpus", "--gpu", nargs="?", const=_ALL, metavar="IDS", help="run on these GPUs, such as 0,1")
    where.add_argument("--cpu", action="store_true", help="run on the CPU")
    _add_fields(parser, Options)


def normalized(word: str) -> str:
    """`--Num_Processes=2` is `--num-processes=2`."""
    flag, equals, value = word.partition("=")
    return flag.lower().replace("_", "-") + equals + value


def _flags_of(parser: argparse.ArgumentParser) -> list[str]:
    return list(dict.fromkeys(re.findall(r"(?<=\s)--?[a-z][a-z-]*", parser.format_help())))


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    parsed, unknown = parser.parse_known_args(words)
    if unknown:
        flag = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
        raise OptionError(f"{parser.prog} doesn't support {flag!r}. {suggestion(flag, _flags_of(parser))}")
    return parsed


def launch_options(parsed: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(parsed, name) for name in NAMES}
    given = vars(parsed).get("count"), parsed.num_processes, parsed.tpu
    counts = {str(count) for count in given if str(count).lower() not in ("none", "auto", _ALL)}
    if len(counts) > 1:
        raise OptionError(f"There are several numbers of ranks: {', '.join(sorted(counts))}.")
    options["num_processes"] = counts.pop() if counts else None
    if chosen := "tpu" if parsed.tpu else "cuda" if parsed.gpus else "cpu" if parsed.cpu else None:
        options["accelerator"] = chosen
    if parsed.gpus not in (None, _ALL):
        options["devices"] = parsed.gpus
    return options


def _magic_parser() -> argparse.ArgumentParser:
    parser = Parser("%%distributed", usage="%%%%distributed [N] [flags]", add_help=False, allow_abbrev=False)
    parser.add_argument("count", nargs="?", metavar="N", help="how many ranks; by default one per GPU or TPU core")
    parser.add_argument("--out", action="append", metavar="NAMES", help="bring back only these names")
    parser.add_argument("--gather", action="append", metavar="NAMES", help="bind each to the list of all ranks' values")
    parser.add_argument("--background", action="store_true", help="leave the notebook free; .wait() takes the results")
    way = parser.add_mutually_exclusive_group()
    way.add_argument(
        "--divide",
        dest="mode",
        action="store_const",
        const="divide",
        help="run once, and divide every call that can be",
    )
    way.add_argument("--each", dest="mode", action="store_const", const="each", help="run the cell on each rank")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--keep", action="store_true", help="leave the ranks up for later cells")
    how.add_argument("--folds", type=int, metavar="K", help="run the cell K times, with `fold` from 0")
    how.add_argument("--setup", action="store_true", help="run the cell here, and again in every later rank")
    _add_fields(parser, FoldOptions)
    add_launch_flags(parser)
    return parser


MAGIC_PARSER = _magic_parser()
_TAKE_PAIRS = ("--env", "--rdzv-conf")
_TAKE_NAMES = ("--out", "--gather")


@functools.lru_cache(maxsize=1)  # the same cell is run again and again
def parse_line(line: str) -> MagicLine:
    parsed = parse(MAGIC_PARSER, _words(line))
    options, for_folds = launch_options(parsed), {name: getattr(parsed, name) for name in FOLD_NAMES}
    if parsed.folds is None and (stray := [name for name, value in for_folds.items() if value]):
        raise OptionError(f"--{stray[0].replace('_', '-')} goes with --folds.")
    if parsed.folds is not None and not 1 <= parsed.folds <= MOST_FOLDS:
        raise OptionError(f"--folds must be from 1 to {MOST_FOLDS:,}, not {parsed.folds}.")
    out, gather = _names(parsed.out, "--out") if parsed.out else None, _names(parsed.gather or [], "--gather")
    if parsed.setup and (out or gather or parsed.background):
        raise OptionError(
            "--setup runs the cell in the notebook, and goes with none of --out, --gather and --background."
        )
    options.update(for_folds if parsed.folds else {})
    return MagicLine(options, out, gather, parsed.folds, parsed.keep, parsed.background, parsed.setup)


def _words(line: str) -> list[str]:
    text = _COMMENT.sub(lambda match: match[1] or "", line)
    try:
        words = shlex.split(re.sub(r"""(?i)(--slurm)\s+(?=["'])""", r"\1=", text))  # its value looks like flags
    except ValueError as error:
        raise OptionError(f"%%distributed can't read its line: {error}.") from None
    joined: list[str] = []
    flag = ""
    for word in words:
        if spelled := _as_flag(word, joined[-1] if joined else ""):
            joined.append(spelled)
            flag = spelled.partition("=")[0]
        elif joined and (joined[-1].endswith(",") or word.startswith(",")):  # as in `--gpus 0, 1`
            joined[-1] += word
        elif flag in _TAKE_NAMES and joined[-1] != flag and word.rstrip(",").isidentifier():  # as in `--out a b`
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


def _as_flag(word: str, previous: str) -> str | None:
    word = re.sub("^[\N{EN DASH}\N{EM DASH}]", "--", word)  # what a word processor makes of two hyphens
    if word.startswith("-"):
        return normalized(word)
    if "=" in word and previous not in _TAKE_PAIRS and not previous.endswith(","):  # as in Python: `num_processes=2`
        spellings = normalized(f"--{word}"), normalized(f"-{word}")
        return next((each for each in spellings if each.partition("=")[0] in _flags_of(MAGIC_PARSER)), None)
    return None


def _names(lists: list[str], flag: str) -> tuple[str, ...]:
    names = [name.strip(" '\"") for each in lists for name in each.strip("[]()").split(",") if name.strip()]
    if bad := [name for name in names if not name.isidentifier()]:
        raise OptionError(f"{flag} takes variable names, and {bad[0]!r} isn't one.")
    return tuple(dict.fromkeys(names))
