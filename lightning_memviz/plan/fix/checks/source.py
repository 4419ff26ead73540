"""Reads the script for what it does after the planned steps, and what a change would alter there."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from lightning_memviz.model.differences import Alteration, Altered
from lightning_memviz.model.script import Script

_GATHERS = re.compile(r"full_tensor|get_model_state_dict|get_state_dict|distributed\.checkpoint")
_OF_ONE_RANK = re.compile(r"(?i)rank|master|main_process|is_main|global_zero")


def against_sharding(script: Script) -> Iterator[Alteration]:
    model = script.built.name.removesuffix(".module")
    for file in script.files:
        try:
            source = Path(file).read_bytes()
            tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError):  # the script has made it
            continue
        gathers = bool(_GATHERS.search(source.decode(errors="replace")))
        for line in _saves(tree, model, gathers=gathers):
            yield Alteration(Altered.SAVED_FILES, f"{file}:{line}")
        for line in _calls_on_one_rank(tree, model):
            yield Alteration(Altered.ONE_RANK, f"{file}:{line}")


def against_accumulation(script: Script) -> Iterator[Alteration]:
    """A loop that stops after a number of batches would make fewer updates."""
    for site in script.updates:
        tree = ast.parse(Path(site.file).read_bytes())
        around = [loop for loop in _loops_in(tree) if loop.lineno <= site.line <= (loop.end_lineno or 0)]
        if around and _runs_for_each_batch(around[-1]) and _counts_its_turns(around[-1]):
            yield Alteration(Altered.COUNTED_BATCHES, f"{site.file}:{around[-1].lineno}")


def _loops_in(node: ast.AST) -> list[ast.For | ast.While]:
    return [each for each in ast.walk(node) if isinstance(each, ast.For | ast.While)]


def _runs_for_each_batch(loop: ast.For | ast.While) -> bool:
    """Otherwise a loop within it accumulates."""
    return not any("backward(" in ast.unparse(inner) for inner in _loops_in(loop)[1:])


def _counts_its_turns(loop: ast.For | ast.While) -> bool:
    if isinstance(loop, ast.While):
        return True
    over = ast.unparse(loop.iter)
    if re.search(r"(range|islice)\(", over) and "len(" not in over:
        return True
    branches = [node for node in ast.walk(loop) if isinstance(node, ast.If)]
    exits = [each for each in branches if any(isinstance(node, ast.Break | ast.Return) for node in each.body)]
    return any(_names_in(each.test) & _names_in(loop.target) for each in exits)


def _names_in(node: ast.expr) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _saves(tree: ast.Module, model: str, *, gathers: bool) -> Iterator[int]:
    """Gives the lines that take a state dict, or that expect DDP around the model."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    for node in attributes:
        takes_the_state = node.attr in ("state_dict", "save_pretrained")
        if node.attr == "save_pretrained" and re.search("(?i)tokenizer|processor|config", ast.unparse(node.value)):
            continue
        if (takes_the_state and not gathers) or (node.attr == "module" and ast.unparse(node.value) == model):
            yield node.lineno


def _calls_on_one_rank(tree: ast.Module, model: str) -> Iterator[int]:
    """Gives the lines that use the model on one rank alone. Sharded, it would wait there for the others."""
    for branch in ast.walk(tree):
        if not isinstance(branch, ast.If) or not _OF_ONE_RANK.search(ast.unparse(branch.test)):
            continue
        for node in ast.walk(ast.Module(branch.body, [])):
            if not isinstance(node, ast.Call) or ast.unparse(node.func) == "print":
                continue
            if model != "self" and model in map(ast.unparse, [node.func, *node.args]):
                yield node.lineno
