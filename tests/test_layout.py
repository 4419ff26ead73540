"""Imports point one way, and torch's private names stay in one package."""

import ast
import sys
from pathlib import Path

import pytest

import lightning_memviz

ROOT = Path(lightning_memviz.__file__).parent
FILES = sorted(ROOT.rglob("*.py"))
# Each room may import those before it, and the libraries beside its name.
ROOMS = [
    ({"errors", "old_pickles", "model"}, {"numpy"}),
    ({"store"}, {"fsspec", "numpy"}),
    ({"replay"}, {"numpy"}),
    ({"capture"}, {"torch", "psutil", "numpy"}),
    ({"analysis"}, {"numpy", "pandas"}),
    ({"findings"}, {"numpy", "torch"}),
    ({"report"}, {"numpy", "pandas", "pyecharts", "jinja2", "markupsafe"}),
    ({"loggers"}, {"pandas", "wandb", "tensorboard", "werkzeug"}),
    ({"loading", "profile"}, {"pandas"}),
    ({"runtime"}, {"torch"}),
    ({"profiler"}, {"torch"}),
    ({"callback", "lightning_adapter"}, {"torch", "lightning", "pytorch_lightning"}),
    ({"plan"}, {"torch", "lightning", "numpy"}),
    ({"cli", "__init__", "__main__"}, set()),
]
KNOW_TORCH = {"capture", "runtime", "profiler", "callback", "lightning_adapter"}


def knows_torch(file):
    """Of the findings, only those that the live run makes. Of a plan, only its worker process."""
    is_live_finding = file.parent.parent.name == "findings" and file.name != "post_mortem.py"
    return room_of(file) in KNOW_TORCH or is_live_finding or ROOT / "plan" / "worker" in file.parents


def room_of(file):
    return file.relative_to(ROOT).parts[0].removesuffix(".py")


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "file", [file for file in FILES if file != ROOT / "__init__.py"], ids=lambda file: str(file.relative_to(ROOT))
)
def test_imports_point_up(file):
    (level,) = (index for index, (names, _) in enumerate(ROOMS) if room_of(file) in names)
    allowed = {name for names, _ in ROOMS[: level + 1] for name in names} | {"__version__"}
    libraries = ROOMS[level][1]
    if not knows_torch(file):
        allowed, libraries = allowed - KNOW_TORCH, libraries - {"torch"}
    for name in imports(file):
        package, *rest = name.split(".")
        if package == "lightning_memviz":
            assert rest[0] in allowed, name
        else:
            assert package in {*sys.stdlib_module_names, "typing_extensions", *libraries}, name


def test_private_torch_names_are_in_one_package():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    files = [file for file in FILES if knows_torch(file) and file.parent.name != "torch_private"]
    files.remove(ROOT / "plan" / "worker" / "trainer.py")  # it has Lightning's private names
    not_torchs = {"_replace", "_getframe", "_current_frames", "_should_accumulate", "_adapter", "_guard", "_held"}
    not_torchs |= {"_exit", "_recorder_of_a_copy"}
    for file in files:
        assert not [
            name for name in imports(file) if name.startswith("torch") and any(map(is_private, name.split(".")))
        ]
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in not_torchs:
                assert ast.unparse(node.value) == "self", f"{file.name}:{node.lineno}"


def test_reading_a_run_needs_no_torch(python):
    script = f"""
import sys
sys.modules["torch"] = sys.modules["lightning"] = None
import lightning_memviz, lightning_memviz.cli
assert not {{"numpy", "pandas", "fsspec"}} & set(sys.modules)
run = {str(Path(__file__).with_name("fixtures") / "version1")!r}
profile = lightning_memviz.load(run)
assert len(profile.layers) and len(lightning_memviz.compare(profile, run)) and profile.tree().total_bytes
for arguments in (["summary", run], ["report", run, "-o", "page.html"], ["check", run, "--baseline", run]):
    assert lightning_memviz.cli.main(arguments) == 0
import lightning_memviz.loggers.tensorboard_tab
"""
    assert "OK: " in python("-c", script).stdout
