"""The rules of the layout that import-linter cannot check. Its own are in `.importlinter`."""

import ast
import configparser
import sys
from collections import Counter
from pathlib import Path

from helpers import CHECKOUT

import lightning_memviz

ROOT = Path(lightning_memviz.__file__).parent
TREES = {file.relative_to(ROOT): ast.parse(file.read_text(encoding="utf-8")) for file in sorted(ROOT.rglob("*.py"))}
KNOW_TORCH = ("capture/", "runtime/", "profiler.py", "callback.py", "plan/worker/")


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_library_has_a_contract_that_says_who_may_import_it():
    contracts = configparser.ConfigParser()
    contracts.read(CHECKOUT / ".importlinter")
    listed = {name for each in contracts.values() for name in each.get("protected_modules", "").split()}
    own = {name for name in listed if name.startswith("lightning_memviz.")}
    used = {name.partition(".")[0] for tree in TREES.values() for name in imports(tree)}
    assert used - {*sys.stdlib_module_names, "typing_extensions", "lightning_memviz"} == listed - own


def test_private_torch_names_are_in_one_package():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    files = [file for file in TREES if file.as_posix().startswith(KNOW_TORCH) and file.parent.name != "torch_private"]
    not_torchs = {"_replace", "_getframe", "_current_frames", "_should_accumulate", "_adapter", "_guard", "_held"}
    not_torchs |= {"_data", "_exit", "_recorder_of_a_copy", "_attn_implementation"}
    for file in files:
        assert not [
            name for name in imports(TREES[file]) if name.startswith("torch") and any(map(is_private, name.split(".")))
        ]
        for node in ast.walk(TREES[file]):
            if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in not_torchs:
                assert ast.unparse(node.value) == "self", f"{file}:{node.lineno}"


def test_only_patching_replaces_what_another_library_has():
    """It looks for a name that the file has imported from elsewhere, and that has an attribute set."""
    replaced = []
    for file, tree in TREES.items():
        assert not any(name.startswith("unittest") for name in imports(tree))
        foreign = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom) and "lightning_memviz" not in ast.unparse(node):
                foreign.update((alias.asname or alias.name).partition(".")[0] for alias in node.names)
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                name = ast.unparse(node)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
                name = ast.unparse(node.args[0])
            else:
                continue
            is_of_a_result = "(" in name or "[" in name
            if name.partition(".")[0] in foreign and not is_of_a_result and name not in ("sys.argv", "sys.orig_argv"):
                replaced.append(f"{file}:{node.lineno}")
    assert not replaced


def test_no_two_classes_have_one_name():
    classes = (node for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(each.name.lstrip("_") for each in classes).items() if count > 1] == []
