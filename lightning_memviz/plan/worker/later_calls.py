"""Reads from the script's source whether it is sure to call `fit` on this Trainer later."""

import ast
import contextlib
import linecache
import sys
import traceback

from lightning_memviz.frames import is_model_code


def fit_follows() -> bool:
    """As after a baseline's validation. A call under a condition does not count, since it may never come."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_model_code(frame) and frame.f_globals.get("__package__") != __package__:
            with contextlib.suppress(SyntaxError):
                tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
                calls = (each for each in ast.walk(tree) if isinstance(each, ast.Call) and _spans(each, line))
                trainers = {_receiver(call, ("fit", "validate", "test", "predict")) for call in calls} - {None}
                later = (each.value for each in _statements_after(tree, line) if isinstance(each, ast.Expr))
                return any(_receiver(call, ("fit",)) in trainers for call in later)
    return False


def _spans(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _statements_after(parent: ast.AST, line: int) -> list[ast.stmt]:
    """Those in the blocks around a line, within its function."""
    for _, block in ast.iter_fields(parent):
        for index, each in enumerate(block if isinstance(block, list) else ()):
            if isinstance(each, ast.stmt) and _spans(each, line):
                later = [] if isinstance(each, ast.FunctionDef | ast.ClassDef) else block[index + 1 :]
                return _statements_after(each, line) + later
    return []


def _receiver(call: ast.expr, methods: tuple[str, ...]) -> str | None:
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr in methods:
        return ast.dump(call.func.value)
    return None
