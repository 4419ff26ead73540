"""`run COMMAND` is that command. Most of these start no torch, and are quick."""

import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest
from helpers.processes import free_port

from integration.attach.test_run import run
from integration.test_same_job import under_run
from lightning_memviz import load

SAYS_IF_ATTACHED = "import sys; print('lightning_memviz.attach.process' in sys.modules)"


def write(name, text, mode=0o644):
    Path(name).write_text(text)
    Path(name).chmod(mode)


@pytest.mark.parametrize(
    ("name", "text", "mode", "expected"),
    [
        ("job.sbatch", "#!/bin/bash\n#SBATCH -N 2\nwords=(a b); echo ${words[1]}", 0o644, "b"),
        ("job.slurm", "#SBATCH -N 2\nhostname >/dev/null\necho shell", 0o644, "shell"),
        ("launch", "true\necho shell", 0o755, "shell"),
        ("launch.sh", "#!/usr/bin/env bash\n[[ -n $BASH ]] && echo bash", 0o644, "bash"),
        ("train", "import sys\nprint('python')", 0o644, "python"),
        ("pipe.sh", "set -o pipefail; yes | head -n 0; echo $?", 0o644, str(128 + signal.SIGPIPE)),
    ],
)
def test_each_file_gets_its_own_interpreter(name, text, mode, expected):
    write(name, text, mode)
    assert run(f"./{name}").stdout.strip() == expected


def test_a_shebang_is_honoured_and_a_python_without_the_package_is_named():
    venv.create("other", symlinks=True)
    write("train.py", f"#!{Path.cwd()}/other/bin/python\nimport sys; print(sys.prefix)", 0o755)
    done = run("./train.py")
    assert done.stdout.strip() == str(Path("other").resolve()) and "Install lightning-memviz for" in done.stderr
    assert run("train.py").stdout.strip() == sys.prefix  # which a shell would not have run


def test_a_launch_script_may_set_pythonpath():
    write("launch.sh", f'export PYTHONPATH=src\n"{sys.executable}" -I -c "{SAYS_IF_ATTACHED}"')
    assert run("sh", "launch.sh").stdout.strip() == "True"
    assert subprocess.check_output(["sh", "launch.sh"], text=True).strip() == "False"


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once_and_the_job_has_no_child_of_ours(send):
    job = """import os, psutil, signal, sys
heard, tell = os.pipe2(os.O_NONBLOCK)
signal.signal(signal.SIGTERM, lambda *_: None)
signal.set_wakeup_fd(tell)
print(len(psutil.Process().children()), flush=True)
sys.stdin.read()
print(len(os.read(heard, 99)))
"""
    write("job.py", job)
    command = [sys.executable, "-m", "lightning_memviz", "run", "sh", "-c", f"exec '{sys.executable}' job.py"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, start_new_session=True, text=True, **pipes) as process:
        assert process.stdout.readline() == "0\n"
        for _ in range(4):
            send(process.pid, signal.SIGTERM)
            time.sleep(0.1)
        assert process.communicate()[0] == "4\n"


@pytest.mark.slow
def test_deepspeed_passes_us_on_to_each_node():
    """Its real launcher, with mocks of ssh and pdsh. Like those, they give the command a bare environment."""
    os.mkdir("bin")
    write("bin/ssh", "#!/bin/sh\necho 127.0.0.1", 0o755)
    exports = 'exports=$(printf "%s " "$@" | grep -o "export [^;]*;" | tr -d "\\n")'
    write("bin/pdsh", f"#!/bin/sh\n{exports}\nenv -i /bin/sh -c \"$exports '{sys.executable}' job.py\"", 0o755)
    write("job.py", SAYS_IF_ATTACHED)
    write("hosts", "node1.invalid slots=1\nnode2.invalid slots=1\n")
    launcher = ["deepspeed", "--hostfile", "hosts", "--master_addr", "127.0.0.1", "job.py"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
        patch.setenv("DS_ACCELERATOR", "cpu")
        assert run(*launcher).stdout.split()[-1] == "True"


SLURM_TASK = """
import os, sys, torch
from lightning_memviz.attach.process import attach_as_asked
attach_as_asked()
model = torch.nn.Linear(8, 8)
with torch.no_grad():
    model(torch.ones(1, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
if "again" in sys.argv:
    model(torch.ones(1, 8))
rank = int(os.environ["SLURM_PROCID"])
torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(model)
for _ in range(4):
    model(torch.ones(4, 8)).mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("trials", ["once", "again"])
def test_the_tasks_of_srun_make_one_report(python, trials):
    """srun is mocked by its variables. Each task tries its model before it joins the others."""
    shared = {**under_run(os.path.abspath("out")), "SLURM_STEP_NUM_TASKS": "2"}
    python.each([{**shared, "SLURM_PROCID": rank} for rank in "01"], "-c", SLURM_TASK, free_port(), trials)
    assert sorted(set(load("out").batches["rank"])) == [0, 1] and os.listdir() == ["out"]
