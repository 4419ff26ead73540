"""What `plan` does before it runs a script, and its search. tests/cuda has the plans themselves."""

import math
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_memviz.cli import main
from lightning_memviz.plan.gpus import find_gpu
from lightning_memviz.plan.search import Trial, largest_that_fits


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


def test_cards_as_people_and_nvidia_smi_name_them():
    names = {"Tesla T4": "T4", "NVIDIA A100-SXM4-80GB": "A100-80GB", "a100": "A100-40GB", "4090": "RTX-4090"}
    names |= {"NVIDIA H100 80GB HBM3": "H100", "h100_nvl": "H100-NVL", "NVIDIA A100-PCIE-40GB": "A100-40GB"}
    assert {name: find_gpu(name).name for name in names} == names


def search(low, high, need, capacity):
    tried = []

    def attempt(value):
        tried.append(value)
        return Trial(need(value) <= capacity, need(value) - capacity)

    found = largest_that_fits(low, high, attempt)
    assert len(set(tried)) == len(tried) and low <= min(tried) <= max(tried) <= high
    return found, len(tried)


@given(st.integers(0, 50), st.lists(st.integers(0, 10**6), min_size=1, max_size=256), st.integers(0, 10**8))
def test_the_search_agrees_with_trying_each_value(low, rises, capacity):
    needs = {low + index: sum(rises[: index + 1]) for index in range(len(rises))}
    found, trials = search(low, max(needs), needs.get, capacity)
    assert found == max((value for value, need in needs.items() if need <= capacity), default=None)
    assert trials <= 30


def test_the_search_takes_few_trials():
    assert search(1, 256, lambda size: 20_000 + 700 * size, 80_000) == (85, 4)
    found, trials = search(1, 65536, lambda length: max(30_000, 20_000 + 3 * length + length**2 // 1000), 80_000)
    assert found == 6389 and trials <= 12  # halving takes 17


def test_the_search_goes_on_past_values_that_cannot_run():
    assert search(1, 256, lambda size: 10 * size if size < 100 else math.inf, 595)[0] == 59


def test_the_callback_loads_no_plan(python):
    script = "import sys, helpers; helpers.fit(); print([name for name in sys.modules if 'memviz.plan' in name])"
    assert python("-c", script).stdout.splitlines()[-1] == "[]"
