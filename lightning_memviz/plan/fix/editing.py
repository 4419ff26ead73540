"""Writes the code of changes into a copy of the script and into its command, as the user would."""

import ast
import difflib
import io
import os
import re
import textwrap
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lightning_memviz.model.code import Arguments, Launch, Piece, Setting, Statements, Variable
from lightning_memviz.model.script import Flag, Site

_POSITIONS = {"batch_size": 1, "requires_gradient_sync": 0, "enabled": 1}  # of what scripts give without its name
_FOR_ONE_NODE = ("--nproc-per-node", "--nproc_per_node", "--num_gpus")


class _Replacement(NamedTuple):
    start: int  # in bytes of UTF-8, as Python counts columns
    end: int
    text: str


@dataclass
class Edited:
    command: list[str]
    files: dict[str, bytes] = field(default_factory=dict)  # the new content of each

    def folder(self) -> str:
        """Returns the folder that the patch starts from, if that is not the working one. `patch` refuses `..`."""
        common = os.path.commonpath([os.getcwd(), *map(os.path.abspath, self.files)])
        if common == os.getcwd():
            return ""
        return common

    def patch(self) -> bytes:
        """Returns a diff for `patch -p0`."""
        lines: list[bytes] = []
        for file, content in self.files.items():
            name = os.fsencode(os.path.relpath(file, self.folder() or os.curdir))
            if b" " in name:
                name += b"\t"  # which ends a name
            before = Path(file).read_bytes().splitlines(keepends=True)
            for line in difflib.diff_bytes(difflib.unified_diff, before, content.splitlines(keepends=True), name, name):
                lines.append(line)
                if not line.endswith(b"\n"):
                    lines.append(b"\n\\ No newline at end of file\n")
        return b"".join(lines)


def apply(pieces: Iterable[Piece], command: list[str]) -> Edited:
    edited = Edited(list(command))
    by_file = defaultdict[str, list[Arguments | Statements]](list)
    for piece in pieces:
        if isinstance(piece, Setting):
            _set(piece, edited)
        elif isinstance(piece, Variable):
            edited.command[:0] = ["env", f"{piece.name}={piece.value}"]
        elif isinstance(piece, Launch):
            _relaunch(piece, edited)
        elif isinstance(piece, Arguments):
            by_file[piece.call.file].append(piece)
        elif isinstance(piece, Statements):
            by_file[piece.site.file].append(piece)
    for file, own_pieces in by_file.items():
        edited.files[file] = _SourceFile(Path(file).read_bytes()).with_all(own_pieces)
    return edited


# ---- The command


def _set(setting: Setting, edited: Edited) -> None:
    """The flag is changed where it stands: in the command, or in a shell script that the command names."""
    name = setting.flag.spelling.removesuffix("=")
    words = edited.command
    for at in reversed(range(1, len(words))):
        if words[at].startswith(f"{name}="):
            words[at] = f"{name}={setting.value or True}"
            return
        if words[at] == name:
            following = "".join(words[at + 1 : at + 2])
            end = at + 1
            if following.lower() == "false" or (setting.flag.takes_a_value and not following.startswith("--")):
                end += 1
            words[at:end] = setting.words()
            return
    in_a_script = re.compile(rb"(?m)^([^#\n]*?(?<![\w.-])" + re.escape(name.encode()) + rb"[ =]+)[^\s\\-][^\s\\]*")
    for file in filter(_is_a_shell_script, words):
        path = os.path.realpath(file)
        content = edited.files.get(path) or Path(path).read_bytes()
        if setting.flag.takes_a_value and in_a_script.search(content):
            edited.files[path] = in_a_script.sub(lambda match: match[1] + setting.value.encode(), content)
            return
    words += setting.words()


def _relaunch(launch: Launch, edited: Edited) -> None:
    """Only the options that the launcher has been given are changed."""
    counts = dict.fromkeys(_FOR_ONE_NODE, launch.gpus_a_node)
    counts |= dict.fromkeys(("--nnodes", "--num_nodes", "--num_machines"), launch.nodes)
    counts["--num_processes"] = launch.nodes * launch.gpus_a_node
    for name, count in counts.items():
        if any(word.partition("=")[0] == name for word in edited.command):
            _set(Setting(Flag(name), str(count)), edited)


def _is_a_shell_script(word: str) -> bool:
    return word.endswith((".sh", ".bash", ".sbatch", ".slurm")) and os.path.isfile(word)


# ---- The source


class _SourceFile:
    """Keeps all of a file that no piece changes: its comments, its line ends and its encoding."""

    def __init__(self, content: bytes) -> None:
        self._encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        self._text = content.decode(self._encoding).encode()
        self._lines = self._text.splitlines(keepends=True)
        self._line_end = "\r\n" if b"\r\n" in self._text else "\n"
        self._tree = ast.parse(content)

    def with_all(self, pieces: list[Arguments | Statements]) -> bytes:
        replacements: list[_Replacement] = []
        values = defaultdict[Site, dict[str, str]](dict)
        for piece in pieces:
            if isinstance(piece, Statements):
                replacements.append(self._of_statements(piece))
                continue
            values[piece.call] |= piece.values
            if piece.imports:
                replacements.append(self._before(self._statement_around(piece.call), piece.imports))
        for call, given in values.items():
            replacements += self._of_arguments(self._node(call, ast.Call), given)
        text = self._text
        for start, end, new in sorted(replacements, key=lambda each: each[:2])[
            ::-1
        ]:  # those at one place keep their order
            text = text[:start] + new.replace("\n", self._line_end).encode() + text[end:]
        return text.decode().encode(self._encoding)

    def _of_arguments(self, call: ast.Call, values: dict[str, str]) -> Iterator[_Replacement]:
        added = {}
        for name, value in values.items():
            present = [each.value for each in call.keywords if each.arg == name]
            present += call.args[_POSITIONS.get(name, len(call.args)) :][:1]
            if present:
                yield _Replacement(self._start(present[0]), self._end(present[0]), value)
            else:
                added[name] = value
        if added:
            yield from self._of_new_arguments(call, added)

    def _of_new_arguments(self, call: ast.Call, values: dict[str, str]) -> Iterator[_Replacement]:
        if unpacked := [each.value for each in call.keywords if each.arg is None]:  # it may have one of those names
            items = ", ".join(f"{name!r}: {value}" for name, value in values.items())
            yield _Replacement(self._start(unpacked[-1]), self._start(unpacked[-1]), "{**")
            yield _Replacement(self._end(unpacked[-1]), self._end(unpacked[-1]), f", {items}}}")
            return
        listed = ", ".join(f"{name}={value}" for name, value in values.items())
        closing = self._end(call) - 1
        last = max(map(self._end, [*call.args, *call.keywords]), default=None)
        if last is None:
            yield _Replacement(closing, closing, listed)
        elif last > closing:  # a generator shares the call's brackets
            yield _Replacement(self._start(call.args[0]), self._start(call.args[0]), "(")
            yield _Replacement(last, last, f", {listed})")
        else:
            brackets = re.match(rb"(?:\s*\))*", self._text[last:closing])
            assert brackets
            yield _Replacement(last + brackets.end(), last + brackets.end(), f", {listed}")

    def _of_statements(self, piece: Statements) -> _Replacement:
        if piece.position == "top":
            first = next(node for node in self._tree.body if not _must_come_first(node))
            return self._before(first, piece.code)
        statement = self._node(piece.site, ast.stmt)
        if piece.position == "before":
            return self._before(statement, piece.code)
        if piece.position == "after":
            return self._after(statement, piece.code)
        if piece.position == "at the end":
            last = statement.body[-1]
            if isinstance(last, ast.Return):
                return self._before(last, piece.code)
            if isinstance(statement, ast.ClassDef):
                return self._after(last, f"\n{piece.code}")
            return self._after(last, piece.code)
        code = textwrap.indent(piece.code, self._indentation(statement)).lstrip()
        return _Replacement(self._start(statement), self._end(statement), code)

    def _before(self, statement: Any, code: str) -> _Replacement:
        first_line = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
        start = self._offset(first_line, 0)
        return _Replacement(start, start, textwrap.indent(code, self._indentation(statement)) + "\n")

    def _after(self, statement: Any, code: str) -> _Replacement:
        end = self._offset(statement.end_lineno, len(self._lines[statement.end_lineno - 1].rstrip(b"\r\n")))
        start_of_the_line = self._lines[statement.lineno - 1][: statement.col_offset]
        if start_of_the_line.strip():  # as in `if ready: optimizer.step()`
            return _Replacement(self._end(statement), self._end(statement), f"; {code}")
        return _Replacement(end, end, "\n" + textwrap.indent(code, self._indentation(statement)))

    def _node(self, site: Site, kind: type) -> Any:
        """Calls such as `Trainer().fit()` start at one place, so a call must have the site's name too."""
        nodes: list[Any] = [node for node in ast.walk(self._tree) if isinstance(node, kind)]
        for node in nodes:
            is_there = (node.lineno, node.col_offset) == (site.line, site.column)
            if is_there and (not isinstance(node, ast.Call) or ast.unparse(node.func) == site.name):
                return node
        raise LookupError(f"{site.file} has changed since the job was planned")

    def _statement_around(self, site: Site) -> ast.stmt:
        statements = (node for node in ast.walk(self._tree) if isinstance(node, ast.stmt))
        return [node for node in statements if node.lineno <= site.line <= (node.end_lineno or 0)][-1]

    def _indentation(self, statement: Any) -> str:
        line: str = self._lines[statement.lineno - 1].decode()
        return line[: len(line) - len(line.lstrip())]

    def _offset(self, line: int, column: int) -> int:
        return sum(map(len, self._lines[: line - 1])) + column

    def _start(self, node: Any) -> int:
        return self._offset(node.lineno, node.col_offset)

    def _end(self, node: Any) -> int:
        return self._offset(node.end_lineno, node.end_col_offset)


def _must_come_first(node: ast.stmt) -> bool:
    is_a_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_a_docstring or (isinstance(node, ast.ImportFrom) and node.module == "__future__")
