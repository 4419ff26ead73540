"""Tells which nodes of the graph each kernel computes, and which node each of its buffers holds.

The generated code does not say. But a kernel can compute only what follows from the buffers that it reads, and a buffer
can hold only a node of its size. Where that leaves several nodes, all are kept.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from lightning_memviz.capture.compiled.graph_text import Graph
from lightning_memviz.capture.compiled.shapes import numbers_in
from lightning_memviz.capture.layouts import layout
from lightning_memviz.model.origins import Layout

_ALLOCATION = re.compile(r"(\w+) = empty_strided\w*\(\((.*?)\), \((.*)\), .*?torch\.(\w+)\)")
_ALIAS = re.compile(r"(\w+) = (?:reinterpret_tensor\((\w+), \((.*?)\), \(|(\w+)(?:$|[;\[ ]))")
_CALL = re.compile(r"(?:(\w+) = )?([\w.]+)\((.*)")
_EXTERNAL = re.compile(r"(?:extern_kernels|torch\.ops\.\w+|aten)\.(\w+)")
_FUSED = re.compile(r"(?:cpp|triton_\w{3})_(fused\w*)_\d+")
_WORD = re.compile(r"\w+")
_NO_KERNELS = ("assert_", "copy_misaligned", "copy_if_mis")  # the starts of other calls in the code


@dataclass(eq=False)
class Buffer:
    """A buffer is one use of a block."""

    line: int  # of the generated code, at which this use begins
    allocation: int  # the line that allocated the block
    layout: Layout | None  # as Inductor has it
    size: int | None  # in bytes, with the padding of its strides
    nodes: set[str] = field(default_factory=set)  # it holds one of these,
    copied: set[str] = field(default_factory=set)  # or, less likely, a copy or a partial result of these
    is_written: bool = False


@dataclass
class Kernel:
    line: int
    op: str
    nodes: set[str]  # that it may compute
    outputs: list[Buffer]
    allocates: bool = False  # its results, by itself
    is_tuned: bool = False  # Triton's. What it allocates is scratch for timing it, at its first call.


def kernels_of(
    graph: Graph, layouts: Mapping[str, Layout], code: str, first_line: int, symbols: Mapping[str, int]
) -> list[Kernel]:
    lines = _body_of_function(code, first_line)
    reader = _CodeReader(graph, _Flow(graph, layouts, _external_ops(lines)), symbols)
    for number, line in enumerate(lines, first_line + 1):
        reader.read(number, line)
    return reader.kernels


def _body_of_function(code: str, first_line: int) -> list[str]:
    lines = []
    for line in code.split("\n")[first_line:]:
        lines.append(line.strip())
        if lines[-1].startswith("return "):
            break
    return lines


def _external_ops(lines: list[str]) -> set[str]:
    """Returns the operators that the code calls, and that no generated kernel computes."""
    ops: set[str] = set()
    for line in lines:
        if not line.startswith("#"):
            ops.update(op.strip("_") for op in _EXTERNAL.findall(line))
    return ops


class _CodeReader:
    """A code reader goes through the generated code, and knows which buffer each variable holds."""

    def __init__(self, graph: Graph, flow: "_Flow", symbols: Mapping[str, int]) -> None:
        self.kernels: list[Kernel] = []
        self._flow = flow
        self._symbols = symbols
        self._buffers = {name: Buffer(0, 0, None, None, {name}, is_written=True) for name in graph.arguments}

    def read(self, number: int, line: str) -> None:
        if allocation := _ALLOCATION.match(line):
            variable, sizes, strides, dtype = allocation.groups()
            shaped, size = _storage(sizes, strides, dtype, self._symbols)
            self._buffers[variable] = Buffer(number, number, shaped, size)
            return
        if self._read_alias(number, line):
            return
        if line.startswith("return "):
            self._flow.narrow(self._buffers_in(line), self._flow.results)
            return
        if call := _CALL.match(line):
            self._read_call(number, *call.groups())

    def _read_alias(self, number: int, line: str) -> bool:
        """Returns whether the line gives a known buffer another name."""
        alias = _ALIAS.match(line)
        if not alias:
            return False
        variable, reinterpreted, sizes, renamed = alias.groups()
        buffer = self._buffers.get(reinterpreted or renamed)
        if not buffer:
            return False
        if line.endswith("# reuse"):
            buffer = _reused(buffer, number, sizes, self._symbols)
        self._buffers[variable] = buffer
        return True

    def _read_call(self, number: int, variable: str | None, callee: str, arguments: str) -> None:
        if callee.startswith(_NO_KERNELS):
            return
        used = list(dict.fromkeys(self._buffers_in(arguments)))
        if variable and _EXTERNAL.match(callee):  # it allocates its result by itself
            self._buffers[variable] = Buffer(number, number, None, None)
            used.append(self._buffers[variable])
        if used:
            self.kernels.append(self._flow.run(number, callee, used))

    def _buffers_in(self, text: str) -> list[Buffer]:
        return [self._buffers[word] for word in _WORD.findall(text) if word in self._buffers]


def _storage(sizes: str, strides: str, dtype: str, symbols: Mapping[str, int]) -> tuple[Layout | None, int | None]:
    shape = numbers_in(sizes, symbols)
    steps = numbers_in(strides, symbols)
    kind = getattr(torch, dtype)
    if shape is None or steps is None:
        return None, None
    last = sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    return layout(shape, kind), (last + 1) * kind.itemsize


def _reused(old: Buffer, line: int, sizes: str | None, symbols: Mapping[str, int]) -> Buffer:
    """Returns the next use of a block. A kernel that works in place reads what was there before."""
    shaped = old.layout
    if sizes is not None and old.layout:
        shape = numbers_in(sizes, symbols)
        if shape is not None:
            shaped = layout(shape, getattr(torch, old.layout.dtype))
    return Buffer(line, old.allocation, shaped, old.size, copied=old.nodes or old.copied)


class _Flow:
    """A flow is the graph without its views, and how far the code has got in it."""

    def __init__(self, graph: Graph, layouts: Mapping[str, Layout], external: set[str]) -> None:
        self._external = external
        self._op: dict[str, str] = {}
        self._inputs: dict[str, set[str]] = {}
        self._readers: dict[str, list[str]] = defaultdict(list)
        self._kinds: dict[str, set[tuple[int, str]]] = defaultdict(set)  # the size and the dtype of each result
        base: dict[str, str] = {}
        for node in graph.nodes:
            if node.is_view:
                base[node.name] = base.get(node.inputs[0], node.inputs[0])
            else:
                self._op[node.name] = node.op
                self._inputs[node.name] = {base.get(each, each) for each in node.inputs}
                for each in self._inputs[node.name]:
                    self._readers[each].append(node.name)
            if node.name in layouts and not (node.is_view and node.op):
                result = layouts[node.name]
                self._kinds[base.get(node.name, node.name)].add((result.size, result.dtype))
        self.results = {base.get(name, name) for name in graph.results}
        self._done: set[str] = set()
        self._constants = {
            name for name, inputs in self._inputs.items() if not inputs and self._op[name] not in external
        }
        self._constants |= self._following(self._constants, external)

    def run(self, line: int, callee: str, used: list[Buffer]) -> Kernel:
        outputs = [each for each in used if not each.is_written]
        op = ""
        if external := _EXTERNAL.match(callee):
            op = external[1].strip("_")
            read = [each for each in used if each.is_written]
            nodes = self._external_nodes(op, read, outputs)
        else:
            if fused := _FUSED.match(callee):
                op = fused[1]
            barred = self._external
            if "_tem_" in callee:  # a template has a product in it, and its name tells which
                barred = self._external - set(op.split("_"))
            nodes = self._fused_nodes(barred, used, outputs)
        for each in outputs:
            each.is_written = True
        allocates = any(each.line == line for each in outputs)
        return Kernel(line, op, nodes, outputs, allocates, is_tuned=callee.startswith("triton_"))

    def narrow(self, buffers: list[Buffer], wanted: set[str]) -> None:
        """Narrows down the nodes that these buffers may hold. What reads a buffer later tells what it holds."""
        for each in buffers:
            found = (each.nodes & wanted) or (each.copied & wanted)
            if not found:
                continue
            each.nodes = found
            each.copied = set()
            if len(found) == 1:
                self._done |= found

    def _external_nodes(self, op: str, read: list[Buffer], outputs: list[Buffer]) -> set[str]:
        """Returns the nodes with that operator which read the most of these buffers."""
        votes: Counter[str] = Counter()
        for buffer in read:
            for reader in self._readers_of(buffer.nodes):
                votes[reader] += 2
            for reader in self._readers_of(buffer.copied):  # less likely
                votes[reader] += 1
        fitting = {}
        for name, count in votes.items():
            if self._op[name] == op and name not in self._done and all(self._fits(name, each) for each in outputs):
                fitting[name] = count
        most = max(fitting.values(), default=0)
        nodes = {name for name, count in fitting.items() if count == most}

        inputs: set[str] = set()
        for name in nodes:
            inputs |= self._inputs[name]
        self.narrow(read, inputs)
        if len(nodes) == 1:
            self._done |= nodes
        for each in outputs:
            each.nodes = nodes
            each.copied = set()
        return nodes

    def _fused_nodes(self, barred: set[str], used: list[Buffer], outputs: list[Buffer]) -> set[str]:
        """Returns the nodes that a generated kernel may compute. It has none of the ``barred`` operators."""
        read: set[str] = set()
        for each in used:
            read |= each.nodes | each.copied
        computable = self._constants
        if read:
            computable = self._following(read, barred)
        nodes = computable - self._done
        leaving = {each for each in nodes if each in self.results or not nodes.issuperset(self._readers[each])}
        for each in outputs:
            fitting = {node for node in nodes if self._fits(node, each)}
            each.nodes = (fitting & leaving) or fitting
            each.copied = read
            if fitting:
                each.copied = {node for node in read if self._fits(node, each)}
        return nodes

    def _readers_of(self, names: set[str]) -> set[str]:
        readers: set[str] = set()
        for name in names:
            readers.update(self._readers[name])
        return readers

    def _following(self, known: set[str], barred: set[str]) -> set[str]:
        found: set[str] = set()
        constants = self._constants
        waiting = list(known)
        while waiting:
            for name in self._readers[waiting.pop()]:
                is_new = name not in found and name not in known and self._op[name] not in barred
                if is_new and all(each in known or each in found or each in constants for each in self._inputs[name]):
                    found.add(name)
                    waiting.append(name)
        return found

    def _fits(self, node: str, buffer: Buffer) -> bool:
        kinds = self._kinds.get(node)
        if not buffer.layout or not kinds:
            return True
        return (buffer.layout.size, buffer.layout.dtype) in kinds
