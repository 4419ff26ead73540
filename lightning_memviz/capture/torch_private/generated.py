"""Reads the Python code that ``torch.compile`` generates."""

import traceback
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from lightning_memviz.frames import variables

_INDUCTORS_MODULES = "torch._inductor.runtime.compile_tasks."
_FX_FILES = ("<eval_with_key>", "fx_generated_")
_MAX_WRAPPERS = 8  # the calls between Inductor's graph object and its code


class GeneratedCall(NamedTuple):
    arguments: list[Any]
    is_backward: bool
    module: Any = None  # a GraphModule. Inductor has these two texts instead:
    graph_text: str = ""
    code: str = ""


def is_generated(frame: FrameType) -> bool:
    return _is_inductors(frame) or frame.f_code.co_filename.startswith(_FX_FILES)


def generated_call(frame: FrameType, *, may_read_variables: bool) -> GeneratedCall | None:
    """Reads a frame that is just starting. Returns None if it does not run a whole graph of ``torch.compile``.

    Raises ``LookupError`` and the like where torch is not as expected.
    """
    if _is_inductors(frame):
        if frame.f_code.co_name != "call":
            return None
        graph = _inductors_graph(frame)
        text: str = graph.inductor_post_grad_graph_str
        is_backward = " tangents_1: " in text
        return GeneratedCall(list(frame.f_locals["args"]), is_backward, graph_text=text, code=graph.source_code)
    if frame.f_code.co_name != "forward" or not may_read_variables:
        return None
    module, *arguments = variables(frame).values()
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    if not any(name.startswith(("primals_", "tangents_", "arg0_", "l_")) for name in names):
        return None  # the user's own GraphModule
    is_boxed = len(arguments) == 1 and type(arguments[0]) is list
    if is_boxed:
        arguments = [*arguments[0]]
    return GeneratedCall(arguments, is_backward="tangents_1" in names, module=module)


def nodes_by_line(module: Any) -> dict[int, Any]:
    """Returns the operators of a GraphModule, by their line in its code."""
    nodes = list(module.graph.nodes)
    first = module._prologue_start
    found = {first + line: nodes[index] for line, index in module._lineno_map.items() if index is not None}
    return {line: node for line, node in found.items() if node.op.startswith("call_")}


def _is_inductors(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__", "")).startswith(_INDUCTORS_MODULES)


def _inductors_graph(frame: FrameType) -> Any:
    for caller, _ in islice(traceback.walk_stack(frame.f_back), _MAX_WRAPPERS):
        graph = variables(caller).get("self")
        if type(graph).__name__ == "CompiledFxGraph":
            return graph
    raise LookupError("CompiledFxGraph")
