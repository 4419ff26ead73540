"""Picks a script's likely flags by their names. Only a plan shows whether one does what was meant."""

import re

from lightning_memviz.model.code import Code, Setting
from lightning_memviz.model.script import Flag, Script

_OFF = ("False", "None", "0", "false")


def named(script: Script, pattern: str) -> list[Flag]:
    """The pattern must match the last part of a name, which is in lower case and has underscores."""
    return [flag for flag in script.flags if re.fullmatch(pattern, flag.name.rpartition(".")[2])]


def switched_on(script: Script, pattern: str) -> list[Code]:
    """Returns a way for each such switch that is off."""
    return [[Setting(flag, "True")] for flag in named(script, pattern) if flag.value in _OFF and not flag.choices]


def set_to(script: Script, pattern: str, values: list[str]) -> list[Code]:
    """Returns a way for each such flag, with the first of the values that it allows."""
    found: list[Code] = []
    for flag in named(script, pattern):
        allowed = [value for value in values if value in flag.choices or not flag.choices]
        if allowed and flag.takes_a_value and flag.value != allowed[0]:
            found.append([Setting(flag, allowed[0])])
    return found
