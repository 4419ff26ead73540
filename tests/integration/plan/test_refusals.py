"""What `plan` does before it runs a script. tests/cuda has the plans themselves."""

import sys
from pathlib import Path

import pytest
import torch

from lightning_memviz.cli import main


@pytest.fixture
def refusal(capsys):
    Path("train.py").write_text("open('ran', 'w')")

    def run(*arguments):
        assert main(["plan", *arguments]) == 2
        printed = capsys.readouterr()
        assert not printed.out and printed.err.count("\n") == 1
        assert [each.name for each in Path().iterdir()] == ["train.py"]
        return printed.err

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs a script"),
        ("-m", "needs a script"),
        ("--allowance 2 train.py", "--allowance 2 has no unit"),
        ("--allowance 0.5 train.py", "--allowance 0.5 has no unit"),
        ("--allow-host db:port train.py", "is not a host"),
        ("missing.py", "missing.py: no such script"),
        ("--gpu H1000 train.py", "Known: T4, "),
        ("--memory lots train.py", "is not a size"),
        ("--memory 80 train.py", "give it a unit"),
        ("--gpus 0 train.py", "at least 1"),
        ("--largest 9:1 train.py {}", "is not a range"),
        ("--largest 1:9 train.py 4", "needs {}"),
        ("-o train.py train.py", "is a file"),
    ],
)
def test_bad_input(arguments, message, refusal):
    assert message in refusal(*arguments.split())


@pytest.mark.skipif(bool(torch.version.cuda), reason="needs a CPU build of torch")
def test_a_cpu_build_of_torch(refusal):
    assert f"torch {torch.__version__} is a CPU build" in refusal("train.py", "--gpu", "the script's own")


def test_another_system(refusal, monkeypatch):
    """A fake: only the platform's name is changed."""
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "only on Linux" in refusal("train.py")


def test_the_callback_loads_no_plan(python):
    script = "from helpers.training import *; fit(); print([name for name in sys.modules if 'memviz.plan' in name])"
    assert python("-c", script).stdout.splitlines()[-1] == "[]"
