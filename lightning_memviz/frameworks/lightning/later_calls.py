"""Reads from the script's source whether it is sure to call `fit` on this Trainer later."""

import ast
import linecache

from lightning_memviz.frames import is_model_code, running_frames

_METHODS = ("fit", "validate", "test", "predict")


def fit_follows() -> bool:
    """That is so after a baseline's validation. A call under a condition does not count, since it may never come."""
    for frame in filter(is_model_code, running_frames()):
        try:
            tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        except SyntaxError:
            continue
        line = frame.f_lineno
        running = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _spans(node, line)]
        trainers = {_receiver(call, _METHODS) for call in running} - {None}
        later = [statement.value for statement in _statements_after(tree, line) if isinstance(statement, ast.Expr)]
        return any(_receiver(call, ("fit",)) in trainers for call in later)
    return False


def _spans(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _statements_after(parent: ast.AST, line: int) -> list[ast.stmt]:
    """Returns those in the blocks around a line, within its function."""
    blocks = [value for _, value in ast.iter_fields(parent) if isinstance(value, list)]
    for block in blocks:
        for index, statement in enumerate(block):
            if not isinstance(statement, ast.stmt) or not _spans(statement, line):
                continue
            inner = _statements_after(statement, line)
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                return inner
            return [*inner, *block[index + 1 :]]
    return []


def _receiver(call: ast.expr, methods: tuple[str, ...]) -> str | None:
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr in methods:
        return ast.dump(call.func.value)
    return None
