"""Reads the printed form of an FX graph. That is all that Inductor's cache keeps of it."""

import functools
import linecache
import re
from typing import NamedTuple

from lightning_memviz.model.origins import Line

_SIGNATURE = re.compile(r"^    def forward\(self(.*)\):$", re.MULTILINE)
_ARGUMENT = re.compile(r', (\w+)(?:: "[^"]*")?')
_SOURCE = re.compile(r"# (?:Annotation: .* )?File: (.+?):(\d+) in \S+, code: (.*)")
_ASSIGNMENT = re.compile(r'(\w+)(?:: "([^"]*)")? = ([^;]*)')
_OPERATOR = re.compile(r"torch\.ops\.\w+\.(\w+)")
_NAME = re.compile(r"(?<![\w.'])[A-Za-z_]\w*(?![\w.(]| =)")


class Node(NamedTuple):
    name: str
    op: str  # empty where it only picks one of several results
    inputs: list[str]  # the nodes and arguments that are tensors
    line: Line | None
    statement: int  # the same for nodes that follow one another and come from one line


class Graph(NamedTuple):
    arguments: list[str]
    nodes: list[Node]
    results: list[str]


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Graph:
    """Raises ``ValueError`` if the text is not as expected."""
    if not (signature := _SIGNATURE.search(text)):
        raise ValueError("the graph has no forward")
    arguments = _ARGUMENT.findall(signature[1])
    tensors = {name for name in arguments if f'{name}: "Sym(' not in signature[1]}
    nodes: list[Node] = []
    line, statement = None, 0
    for code in map(str.strip, text[signature.end() :].split("\n")):
        if code.startswith("return "):
            return Graph(arguments, nodes, [each.strip() for each in code[7:].strip("()[],").split(",")])
        if code.startswith("#"):
            line, statement = _line_in(code), statement + 1
        elif (found := _ASSIGNMENT.match(code)) and not (found[2] or "").startswith("Sym("):
            op = _OPERATOR.match(found[3])
            inputs = [name for name in _NAME.findall(found[3]) if name in tensors]
            nodes.append(Node(found[1], op[1].strip("_") if op else "", inputs, line, statement))
            tensors.add(found[1])
    raise ValueError("the graph has no result")


def _line_in(comment: str) -> Line | None:
    """A cached graph may be older than the file, or may come from another file with the same model."""
    if found := _SOURCE.match(comment):
        file, number, code = found[1], int(found[2]), found[3].strip()
        return (file, number) if linecache.getline(file, number).strip().startswith(code) else None
    return None
