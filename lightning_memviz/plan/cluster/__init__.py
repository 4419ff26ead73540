"""Stands in for a cluster's programs. Each runs rank 0 on this machine, so nothing is submitted or contacted."""

import shlex
import sys
from pathlib import Path

PROGRAMS_FOLDER = "programs"  # in the scratch folder. `overlay/programs.c` starts these in the place of real ones.
PROGRAMS = ("sbatch", "srun", "scontrol", "module", "ssh", "pdsh", "mpirun", "mpiexec", "nvidia-smi")


def write_programs(scratch: Path) -> None:
    folder = scratch / PROGRAMS_FOLDER
    folder.mkdir()
    for name in PROGRAMS:
        # -I, because a job's own PYTHONPATH or folder may hide a module of ours.
        command = shlex.join([sys.executable, "-IB", str(Path(__file__).with_name("start.py")), name])
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
