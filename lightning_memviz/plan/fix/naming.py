"""Keeps the names in a change's code clear of the script's own.

A script may have its own `checkpoint`. And within a function, `import torch` would unbind `torch` in the lines above.
"""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lightning_memviz.model.code import Arguments, Piece, Statements
from lightning_memviz.model.script import Site

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Import = ast.Import | ast.ImportFrom


def fitted(piece: Piece) -> Piece:
    """Returns the piece with other names where its own are taken, and without imports that would hide the script's."""
    if isinstance(piece, Statements):
        code, _ = _Scope(piece.site).take(piece.code)
        return replace(piece, code=code)
    if isinstance(piece, Arguments):
        imports, new_names = _Scope(piece.call).take(piece.imports)
        values = {name: _renamed(value, new_names) for name, value in piece.values.items()}
        return replace(piece, imports=imports, values=values)
    return piece


class _Scope:
    """This is the innermost function around a site, or else its module."""

    def __init__(self, site: Site) -> None:
        module, nodes = _parsed(Path(site.file).read_bytes(), site.line)
        outer_imports, own_imports = dict(_imported(module.body)), dict(_imported(nodes))
        self._imports = outer_imports | own_imports
        self._from_outside = outer_imports.keys() - own_imports.keys()
        self._assigned = set(_assigned(nodes))
        self._names = {node.id for node in nodes if isinstance(node, ast.Name)} | self._assigned | own_imports.keys()

    def take(self, code: str) -> tuple[str, dict[str, str]]:
        """Returns the code as it can stand here, and the new name for each that has changed."""
        statements = [each for each in ast.parse(code).body if not isinstance(each, _Function)]
        nodes = [node for statement in statements for node in ast.walk(statement)]
        new_names = {name: self._free(name) for name in _assigned(nodes) if name in self._names}
        imports: dict[int, str] = {}  # by the number of the line
        for statement in statements:
            if not isinstance(statement, _Import):
                continue
            ((name, meaning),) = _imported([statement])
            line = ast.unparse(statement)
            is_the_same = self._imports.get(name) == meaning and name not in self._assigned
            if name in self._names and not is_the_same:
                new_names[name] = self._free(name)
                line += f" as {new_names[name]}"
            elif name in self._names and name in self._from_outside:
                line = ""
            imports[statement.lineno] = line
        lines = (imports.get(at, _renamed(line, new_names)) for at, line in enumerate(code.split("\n"), 1))
        return "\n".join(filter(None, lines)), new_names

    def _free(self, name: str) -> str:
        while name in self._names:
            name += "_"
        return name


@functools.lru_cache(maxsize=16)
def _parsed(source: bytes, line: int) -> tuple[ast.Module, list[ast.AST]]:
    """Returns the module, and all that is in the scope of that line."""
    module = ast.parse(source)
    functions = (node for node in ast.walk(module) if isinstance(node, _Function))
    around = [node for node in functions if node.lineno <= line <= (node.end_lineno or 0)]
    return module, list(ast.walk([module, *around][-1]))


def _assigned(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                yield name
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name


def _imported(nodes: Sequence[ast.AST]) -> Iterator[tuple[str, str]]:
    """Gives each name that an import binds, with what it stands for."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            for each in node.names:
                yield each.asname or each.name, f"{node.module}.{each.name}"
        elif isinstance(node, ast.Import):
            for each in node.names:
                package = each.name.partition(".")[0]
                yield (each.asname, each.name) if each.asname else (package, package)


def _renamed(code: str, new_names: dict[str, str]) -> str:
    """It leaves attributes and texts as they are."""
    return re.sub(r"""(?<![\w.'"])\w+""", lambda match: new_names.get(match[0], match[0]), code)
