"""Reads the script's flags from its parser, from Hydra and from its command line. It imports no torch."""

import argparse
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from lightning_memviz import patching
from lightning_memviz.model.script import Flag, Script
from lightning_memviz.patching import Function, Target

_PURPOSE = "learn the script's flags"
ARGPARSE = Target("argparse", "ArgumentParser.parse_known_args", _PURPOSE)
JSONARGPARSE = Target("jsonargparse", "ArgumentParser.parse_args", _PURPOSE)
HYDRA = Target("hydra._internal.hydra", "run_job", _PURPOSE, is_optional=True)
_WITH_A_VALUE = re.compile(r"(-*\+*[A-Za-z][\w.-]*=)(.*)")
_PLAIN = (str, int, float, bool, type(None))


def collect(script: Script) -> None:
    """A later flag replaces an earlier one of its name."""

    def add(flags: Iterator[Flag]) -> None:
        script.flags = list({flag.name: flag for flag in (*script.flags, *flags)}.values())

    def parse(parse_known: Function, parser: argparse.ArgumentParser, /, *args: Any, **kwargs: Any) -> Any:
        namespace, rest = parse_known(parser, *args, **kwargs)
        add(_of_a_parser(parser, namespace))
        return namespace, rest

    def parse_nested(parse_args: Function, parser: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = parse_args(parser, *args, **kwargs)
        settings = found.as_dict()
        settings = settings.get(settings.get("subcommand"), settings)
        add(Flag(f"--{name}", str(value)) for name, value in _flattened(settings))
        return found

    def start_hydra(*args: Any, config: Any, **kwargs: Any) -> None:
        settings = sys.modules["omegaconf"].OmegaConf.to_container(config)
        add(Flag(f"{name}=", str(value)) for name, value in _flattened(settings) if not name.startswith("hydra."))

    add(_of_the_command_line(sys.orig_argv[2:]))
    patching.wrap(ARGPARSE, parse)
    patching.wrap(JSONARGPARSE, parse_nested)
    patching.before(HYDRA, start_hydra)


def _of_the_command_line(words: list[str]) -> Iterator[Flag]:
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if match := _WITH_A_VALUE.fullmatch(word):
            yield Flag(match[1], match[2])
        elif word.startswith("--") and not following.startswith("-"):
            yield Flag(word, following)


def _of_a_parser(parser: argparse.ArgumentParser, namespace: Any) -> Iterator[Flag]:
    for action in vars(parser)["_actions"]:
        value = getattr(namespace, action.dest, argparse.SUPPRESS)
        if not action.option_strings or value is argparse.SUPPRESS or not isinstance(value, _PLAIN):
            continue
        spellings = [each for each in action.option_strings if not each.startswith(("--no-", "--no_"))]
        written = [each for each in spellings if any(word.partition("=")[0] == each for word in sys.argv)]
        long_ones = [each for each in (*written, *spellings) if each.startswith("--")]
        if long_ones and action.const is not False:
            choices = tuple(map(str, action.choices or ()))
            yield Flag(long_ones[0], str(value), choices, takes_a_value=action.nargs != 0)


def _flattened(settings: Mapping[Any, Any], start: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{start}{name}.")
        elif isinstance(value, _PLAIN):
            yield f"{start}{name}", value
