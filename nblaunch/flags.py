"""The launch options as flags."""

from __future__ import annotations

import argparse
import re
import shlex
from dataclasses import fields
from typing import Any, NamedTuple, NoReturn

from nblaunch.errors import OptionError
from nblaunch.planning.options import FOLD_NAMES, MOST_FOLDS, NAMES, FoldOptions, Options, suggestion

_ALL = "all"
# Quoted text, or a comment. That starts a word, so `--env COLOUR=#fff` has none.
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")


class MagicLine(NamedTuple):
    options: dict[str, Any]
    out: tuple[str, ...] | None
    gather: tuple[str, ...]
    folds: int | None
    keep: bool
    background: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{self.prog}: {message}.")


def magic_parser() -> argparse.ArgumentParser:
    parser = _Parser("%%distributed", usage="%%%%distributed [N] [flags]", add_help=False, allow_abbrev=False)
    parser.add_argument("count", nargs="?", metavar="N", help="how many ranks; by default one per GPU or TPU core")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--tpu", nargs="?", const=_ALL, metavar="N", help="run on TPU cores")
    where.add_argument("--gpus", "--gpu", nargs="?", const=_ALL, metavar="IDS", help="run on these GPUs, such as 0,1")
    where.add_argument("--cpu", action="store_true", help="run on the CPU")
    parser.add_argument("--out", action="append", metavar="NAMES", help="bring back only these names")
    parser.add_argument(
        "--gather", action="append", metavar="NAMES", help="bind each name to the list of every rank's value"
    )
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--keep", action="store_true", help="leave the ranks up for later cells")
    how.add_argument("--folds", type=int, metavar="K", help="run the cell K times, with `fold` from 0")
    parser.add_argument("--background", action="store_true", help="leave the notebook free; .wait() takes the results")
    for option in (*fields(Options), *fields(FoldOptions)):
        flags = ["-n"] * (option.name == "num_processes") + [f"--{option.name.replace('_', '-')}"]
        kind: dict[str, Any] = {
            "metavar": option.metadata["metavar"],
            "action": "append" if option.name == "env" else "store",
        }
        parser.add_argument(
            *flags,
            dest=option.name,
            default=None,
            help=option.metadata["help"] or argparse.SUPPRESS,
            **({"action": "store_true"} if option.name == "debug" else kind),
        )
    return parser


_PARSER = magic_parser()


def parse_line(line: str) -> MagicLine:
    parsed, unknown = _PARSER.parse_known_args(_words(line))
    if unknown:
        known = re.findall(r"--[a-z-]+", _PARSER.format_help())
        flag = unknown[0].partition("=")[0]
        raise OptionError(f"%%distributed doesn't know {flag!r}. {suggestion(flag, dict.fromkeys(known))}")
    options = {name: getattr(parsed, name) for name in (*NAMES, *(FOLD_NAMES if parsed.folds is not None else ()))}
    if parsed.folds is None and (stray := [name for name in FOLD_NAMES if getattr(parsed, name)]):
        raise OptionError(f"--{stray[0].replace('_', '-')} goes with --folds.")
    if parsed.folds is not None and not 1 <= parsed.folds <= MOST_FOLDS:
        raise OptionError(f"--folds must be from 1 to {MOST_FOLDS:,}, not {parsed.folds}.")
    counts = {count for count in (parsed.count, parsed.num_processes, parsed.tpu) if count not in (None, _ALL)}
    if len(counts) > 1:
        raise OptionError(f"%%distributed was given several numbers of ranks: {', '.join(sorted(counts))}.")
    options["num_processes"] = counts.pop() if counts else None
    if chosen := "tpu" if parsed.tpu else "cuda" if parsed.gpus else "cpu" if parsed.cpu else None:
        options["accelerator"] = chosen
    if parsed.gpus not in (None, _ALL):
        options["devices"] = parsed.gpus
    out = _names(parsed.out, "--out") if parsed.out else None
    return MagicLine(
        options, out, _names(parsed.gather or [], "--gather"), parsed.folds, parsed.keep, parsed.background
    )


def _words(line: str) -> list[str]:
    try:
        words = shlex.split(_COMMENT.sub(lambda match: match[1] or "", line))
    except ValueError as error:
        raise OptionError(f"%%distributed can't read its line: {error}.") from None
    joined: list[str] = []
    for word in words:
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            joined.append(flag[:2].lower() + flag[2:].lower().replace("_", "-") + equals + value)
        elif joined and (joined[-1].endswith(",") or word.startswith(",")):  # as in `--gpus 0, 1`
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def _names(lists: list[str], flag: str) -> tuple[str, ...]:
    names = [name.strip() for each in lists for name in each.split(",") if name.strip()]
    if bad := [name for name in names if not name.isidentifier()]:
        raise OptionError(f"{flag} takes variable names, and {bad[0]!r} isn't one.")
    return tuple(dict.fromkeys(names))
