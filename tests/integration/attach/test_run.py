"""The commands `run` and `trace`, as a user starts them."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from helpers import TESTS
from helpers.plans import SCRIPTS
from helpers.processes import free_port, torchrun
from helpers.training import Lit, data, fit

from lightning_memviz import load

LOOPS = SCRIPTS / "loops.py"


def run(*arguments, status=0, paths=(), **options):
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env["PYTHONPATH"] = os.pathsep.join(map(str, [*paths, TESTS, TESTS.parent]))
    command = [sys.executable, "-m", "lightning_memviz", "run", *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stderr[-5000:]
    return done


def test_a_script_gets_its_report():
    done = run("--trace-steps", 1, "--trace-every-n-steps", 4, LOOPS, "plain")
    assert "lightning_memviz: peak" in done.stderr and "lightning_memviz" not in done.stdout
    assert list(load("memviz").batches.step) == [0, 4] and Path("memviz/report.html").exists()


LIGHTNING = """
from helpers.training import *
trainer(*[MemoryVizCallback() for _ in sys.argv[2:]], strategy=sys.argv[1], devices=2).fit(Lit(), data(batches=8))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["torchrun", *torchrun(2)[2:], LOOPS, "ddp"],
        [LOOPS, "spawning"],
        ["job.py", "ddp"],
        ["-m", "job", "ddp_fork", "own"],
    ],
    ids=["torchrun", "spawn", "lightning", "own_callback"],
)
def test_the_ranks_make_one_report(command):
    Path("job.py").write_text(LIGHTNING)
    done = run("-o", "out", *command)
    assert done.stderr.count("lightning_memviz: peak") == 1 and "lightning-memviz:" not in done.stderr
    assert load("out").batches.query("stage == 'train'").groupby("rank").step.apply(list).tolist() == [[0, 1, 2]] * 2
    assert [each.name for each in Path().glob("out*")] == ["out"] and "more than one" not in done.stderr


@pytest.mark.parametrize("launcher", [[], ["env", sys.executable]], ids=["python", "another_program"])
def test_streams_status_signals_and_sitecustomize_are_the_scripts(launcher):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("NAME = 'own'")
    Path("job.py").write_text("""
import os, signal, sys
print(input(), sys.argv[1:], sys.modules["sitecustomize"].NAME, "torch" in sys.modules, flush=True)
os.kill(os.getpid(), signal.SIGTERM) if "kill" in sys.argv else sys.exit(7)
""")
    done = run(*launcher, "job.py", "-o", "--quiet", input="typed", paths=["site"], status=7)
    assert done.stdout == "typed ['-o', '--quiet'] own False\n"
    assert done.stderr.startswith("lightning-memviz: found no training to measure. No Python process on this")
    run(*launcher, "job.py", "kill", input="typed", paths=["site"], status=-signal.SIGTERM)


@pytest.mark.slow
def test_ctrl_c_ends_it_as_it_would_and_a_thread_may_outlive_the_script():
    run("-o", "first", LOOPS, "interrupted", status=-signal.SIGINT, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    assert list(load("first").batches.step) == [0, 1]
    run("-o", "second", LOOPS, "in_a_thread")
    assert list(load("second").batches.query("stage == 'train'").step) == [0, 1, 2]


@pytest.mark.slow
def test_it_says_how_far_a_script_came():
    Path("job.py").write_text("import torch; torch.optim.SGD(torch.nn.Linear(2, 2).parameters())")
    assert "An optimizer was made, but no model was called" in run("job.py").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "needs a script"), (["missing.py"], "no such script"), (["--trace-steps", -1, LOOPS], "at least 0")],
)
def test_bad_arguments(cli, arguments, message):
    assert message in cli("run", *arguments, status=2)


# ---- trace


def test_trace_gets_a_step_from_the_callback(cli):
    class Waiting(Lit):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 8:
                asking.start()
            if batch_idx >= 8:
                asking.join(0.2)
                self.trainer.should_stop = not asking.is_alive()

    printed = []
    asking = threading.Thread(target=lambda: printed.append(cli("trace", ".")))
    steps = list(fit(Waiting(), data(batches=300)).profile.batches.query("stage == 'train'").step)
    assert steps[:3] == [0, 1, 2] and len(steps) == 4 and 8 < steps[3] < 100
    assert f"The latest trace is of train step {steps[3]}," in printed[0] and "lightning_memviz: peak" in printed[0]
    assert not list(Path("memviz").glob(".memviz-trace/*"))


@pytest.mark.slow
def test_trace_reaches_every_rank(python, cli):
    Path("job.py").write_text("""
import time
from helpers.training import *
from lightning_memviz import MemoryProfiler
torch.distributed.init_process_group("gloo")
with MemoryProfiler(net := mlp(32, 8), dirpath="out", verbose=False) as profiler:
    for _ in range(1200):
        net(torch.ones(32)).sum().backward()
        profiler.step()
        time.sleep(0.1)
        if __import__("os").path.exists("stop"):
            break
""")
    (job := threading.Thread(target=python.ranks, args=(2, "job.py"))).start()
    try:
        while job.is_alive() and not Path("out/report.html").exists():
            job.join(0.1)
        cli("trace", "out")
        stored = Path("out/batches.csv").read_text().splitlines()
    finally:
        Path("stop").touch()
        job.join()
    assert len(stored) == 1 + 2 * 4 and load("out").batches.groupby("rank").size().tolist() == [4, 4]


def test_trace_gives_up_if_no_job_answers(cli, monkeypatch):
    monkeypatch.setattr("lightning_memviz.cli.trace.SILENT_SECONDS", 0.5)
    fit()
    assert "no job answers" in cli("trace", "memviz", status=2) and not os.listdir("memviz/.memviz-trace")
    assert "no such folder" in cli("trace", "missing", status=2)


@pytest.mark.slow
def test_two_callers_at_once_both_get_the_answer():
    class Waiting(Lit):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 8:
                callers.extend(subprocess.Popen([sys.executable, "-m", "lightning_memviz", "trace", "."]) for _ in "ab")
            time.sleep(0.05)
            self.trainer.should_stop = bool(callers) and all(each.poll() is not None for each in callers)

    callers = []
    fit(Waiting(), data(batches=600))
    assert [each.wait() for each in callers] == [0, 0]
