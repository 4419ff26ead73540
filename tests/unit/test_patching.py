import importlib
import pickle
import sys
from pathlib import Path

import pytest

from lightning_memviz import patching

SOURCE = """
def double(x): return 2 * x
class Engine:
    def step(self, x): return x
    @staticmethod
    def count(): return 1
"""


@pytest.fixture
def target(monkeypatch, request):
    """Makes targets in a library of the test's own, which has not been imported yet."""
    name = f"library_of_{request.node.name}"
    Path(f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(patching, "TARGETS", {})
    yield lambda path: patching.Target(name, path, "count the steps")
    sys.modules.pop(name, None)


def adding(amount):
    return lambda original, *args: original(*args) + amount


def test_a_patch_waits_for_the_import_and_keeps_the_functions_kind(target):
    for path in ("double", "Engine.step", "Engine.count"):
        patching.wrap(target(path), adding(10))
    library = importlib.import_module(target("").module)
    assert (library.double(1), library.Engine().step(1), library.Engine().count()) == (12, 11, 11)
    assert pickle.loads(pickle.dumps(library.double)) is library.double


def test_patches_are_undone_in_any_order(target):
    library = importlib.import_module(target("").module)
    original = library.double
    first, second = (patching.wrap(target("double"), adding(amount)) for amount in (10, 100))
    first.undo()
    assert library.double(1) == 102
    second.undo()
    assert library.double is original


def test_undoing_leaves_another_tools_wrapper_in_place(target):
    library = importlib.import_module(target("").module)
    patch = patching.wrap(target("double"), adding(10))
    ours = library.double
    library.double = lambda x: -ours(x)
    patch.undo()
    assert library.double(1) == -2


def test_a_missing_target_costs_one_warning(target):
    with pytest.warns(UserWarning, match=r"cannot count the steps, because .* has no .*Engine\.renamed") as caught:
        for _ in range(2):
            patching.before(target("Engine.renamed"), print)
        library = importlib.import_module(target("").module)
    assert len(caught) == 1 and not hasattr(library.Engine, "renamed")


def test_a_listener_that_fails_costs_one_warning(target, lenient):
    patching.after(target("double"), lambda: "its arguments have changed")
    library = importlib.import_module(target("").module)
    with pytest.warns(UserWarning, match="TypeError") as caught:
        assert [library.double(1), library.double(2)] == [2, 4]
    assert len(caught) == 1
