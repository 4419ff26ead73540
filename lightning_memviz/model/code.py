"""The code of a change is a list of pieces. The same pieces are printed, and written into the script for its plan."""

import os
import shlex
from dataclasses import dataclass
from typing import Literal

from lightning_memviz.model.script import Flag, Site


@dataclass(frozen=True)
class Arguments:
    """These are given to a call of the script's, in the place of those of the same names."""

    call: Site
    values: dict[str, str]
    imports: str = ""
    remark: str = ""

    def in_words(self) -> str:
        return f"Pass {self._listed()} to {self.call.name}."

    def __str__(self) -> str:
        remarks = ", ".join(filter(None, [self.remark, _place(self.call)]))
        line = f"{self.call.name}(..., {self._listed()})"
        if remarks:
            line += f"  # {remarks}"
        return "\n".join(filter(None, [self.imports, line]))

    def _listed(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.values.items())


@dataclass(frozen=True)
class Statements:
    site: Site
    position: Literal["top", "before", "after", "instead", "at the end"]  # the last is within a function or a class
    where: str  # the same in words
    code: str
    words: str = ""  # for a finding, which has no room for code

    def in_words(self) -> str:
        return self.words or f"{self.where}: {self.code}"

    def __str__(self) -> str:
        if not self.where:
            return self.code
        place = _place(self.site)
        if place and self.position != "top":
            return f"# {self.where} ({place}):\n{self.code}"
        return f"# {self.where}:\n{self.code}"


@dataclass(frozen=True)
class Setting:
    """A setting gives one of the script's flags another value."""

    flag: Flag
    value: str = ""

    def words(self) -> list[str]:
        if self.flag.spelling.endswith("="):
            return [self.flag.spelling + self.value]
        if self.flag.takes_a_value:
            return [self.flag.spelling, self.value]
        return [self.flag.spelling]

    def __str__(self) -> str:
        return shlex.join(self.words())


@dataclass(frozen=True)
class Variable:
    """This variable is set in the command's environment."""

    name: str
    value: str

    def __str__(self) -> str:
        return f"{self.name}={shlex.quote(self.value)}"


@dataclass(frozen=True)
class Launch:
    """The job is launched on this many GPUs."""

    nodes: int
    gpus_a_node: int
    is_in_the_script: bool = False  # so there is nothing more to print

    def __str__(self) -> str:
        if self.is_in_the_script:
            return ""
        return f"# Start it with: torchrun --nnodes {self.nodes} --nproc-per-node {self.gpus_a_node}"


Piece = Arguments | Statements | Setting | Variable | Launch
Code = list[Piece]


def as_text(code: Code) -> str:
    settings = " ".join(str(piece) for piece in code if isinstance(piece, Setting))
    others = [str(piece) for piece in code if not isinstance(piece, Setting)]
    return "\n".join(filter(None, [settings, *others]))


def as_words(code: Code) -> str:
    """Says what the code does to a script that is not known."""
    return " ".join(piece.in_words() for piece in code if isinstance(piece, Arguments | Statements))


def can_be_applied(code: Code) -> bool:
    """A file that the job has made during its plan is not there to be edited."""
    sites = [piece.call for piece in code if isinstance(piece, Arguments)]
    sites += [piece.site for piece in code if isinstance(piece, Statements)]
    return bool(code) and all(os.path.isfile(site.file) for site in sites)


def _place(site: Site) -> str:
    """A file's name may have a line break, which would end the comment."""
    if not site.file:
        return ""
    return " ".join(f"{os.path.basename(site.file)}:{site.line}".splitlines())
