"""What `plan` makes of a launch line, before anything runs."""

import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from lightning_memviz.cli.command_line import command_of
from lightning_memviz.errors import MemvizError
from lightning_memviz.plan import cluster, host_limit, ranks
from lightning_memviz.plan.cluster import slurm
from lightning_memviz.plan.processes import arguments_for_our_python

SIZES = ("SLURM_NNODES", "SLURM_NTASKS", "SLURM_GPUS_ON_NODE")


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ("", ("1", "1", None)),
        ("--nodes=4 --ntasks-per-node=8 --gres=gpu:8", ("4", "32", "8")),
        ("-N4 --exclusive --gres gpu:a100:4,tmp:20G", ("4", "4", "4")),
        ("-N 2 -n 16 --gpus-per-task=1 -u", ("2", "16", "8")),
        ("--nodes 2 --gpus=h100:16 -l", ("2", "2", "8")),
        ("--gres=gpu --mem 64G", ("1", "1", "1")),
    ],
)
def test_slurms_options_give_the_sizes_and_leave_the_command(options, sizes):
    given, command = slurm.split("srun", [*options.split(), "python", "train.py", "-n", "3"])
    assert command == ["python", "train.py", "-n", "3"]
    assert tuple(map(slurm.variables(given, {}).get, SIZES)) == sizes


def test_a_step_takes_what_it_does_not_say_from_its_job():
    script = "#!/bin/bash\n#SBATCH -N 4  # nodes\n\n#SBATCH --ntasks-per-node=8\n##SBATCH -N 9\nset -e\n#SBATCH -N 7\n"
    job = slurm.variables(slurm.directives(script), {})
    assert slurm.variables({}, job)["SLURM_NTASKS"] == "32"
    assert slurm.variables({"--ntasks-per-node": "1"}, job)["SLURM_NTASKS"] == "4"
    assert slurm.variables({"--nodes": "1", "--ntasks": "1"}, job)["SLURM_NNODES"] == "1"


def planned(line):
    return command_of(Namespace(module=None, script=line.split(), command="plan"), cluster.PROGRAMS)


def test_the_command_of_a_batch_script_and_of_a_line_with_variables():
    Path("job.sh").write_text("#!/bin/bash\n#SBATCH -N 2\nsrun python train.py\n")
    Path("train.py").touch()
    assert planned("job.sh fast") == ["sbatch", "job.sh", "fast"]
    assert planned("srun -N2 train.py") == ["srun", "-N2", "train.py"]
    assert planned("A=1 B=x=y train.py lr=3") == ["env", "A=1", "B=x=y", sys.executable, "train.py", "lr=3"]


def test_a_broken_notebook_is_named():
    Path("job.ipynb").write_text('{"worksheets": []}')
    with pytest.raises(MemvizError, match=r"job\.ipynb: this is no notebook"):
        planned("job.ipynb")


def test_only_a_script_for_this_python_starts_as_a_fork():
    Path("train.py").touch()
    Path("tool").write_text(f"#!{sys.executable}\n")
    Path("other").mkdir()
    Path("other/python").symlink_to(sys.executable)  # as in another environment
    assert arguments_for_our_python([sys.executable, "-u", "train.py", "-x"]) == ["train.py", "-x"]
    assert arguments_for_our_python([sys.executable, "-m", "tool"]) == ["-m", "tool"]
    assert arguments_for_our_python(["./tool", "fit"]) == ["./tool", "fit"]
    others = [[sys.executable, "-O", "train.py"], [sys.executable, "-c", "1"], ["other/python", "train.py"], ["bash"]]
    assert [arguments_for_our_python(each) for each in others] == [None] * 4


@pytest.mark.parametrize(
    ("variables", "asked", "visible"),
    [
        ({}, None, 1),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, None, 2),
        ({"CUDA_VISIBLE_DEVICES": "", "LOCAL_WORLD_SIZE": "8"}, None, 8),
        ({"LOCAL_WORLD_SIZE": "8"}, 2, 2),
    ],
)
def test_the_gpus_that_a_process_finds(monkeypatch, variables, asked, visible):
    monkeypatch.setattr(ranks.os, "environ", variables)
    assert ranks.visible_gpus(asked) == visible


def test_a_script_can_remove_a_variable_of_torchruns_that_it_was_never_given():
    script = """if True:
        import os
        from lightning_memviz.plan import ranks
        ranks.set_torchruns_variables(None, None)
        print(os.environ["RANK"], os.environ.pop("RANK", None), os.environ.pop("RANK"))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["0", "None", "0"]


def fake_machine(available_mib, limit, used_mib, cached_mib):
    """Writes the kernel's files for a process in the control group /job/step, since no test may fill a real one."""
    files = {
        "proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {available_mib * 1024} kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": f"{limit}\n",
        "sys/fs/cgroup/job/memory.current": f"{used_mib * 2**20}\n",
        "sys/fs/cgroup/job/memory.stat": f"anon 5\nfile {cached_mib * 2**20}\nshmem 0\n",
    }
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


@pytest.mark.parametrize("machine", [(100, "max", 0, 0), (9000, 4 * 2**30, 4096, 100)])
def test_a_plan_stops_before_the_machine_or_its_container_is_full(machine):
    fake_machine(*machine)
    with pytest.raises(host_limit.HostIsFull, match=r"only 100\.0 MiB of memory left"):
        host_limit.check(list, Path())


def test_a_container_that_is_full_of_cached_files_has_room():
    fake_machine(9000, 4 * 2**30, 4096, 3000)
    assert host_limit.check(list, Path()) is None
