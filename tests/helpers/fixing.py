"""Asks `plan --fix` about a job, makes the changes as a user would, and really trains on the CPU."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from helpers.plans import plan

JOBS = Path(__file__).parent / "fix_scripts"
_OF_A_PLAN = re.compile(r"(?m)^  \w.*: (?:fits|does not fit|fails with|checking its training).*")


def card(mib, name="A100"):
    return "--gpu", name, "--memory", f"{mib}MiB", "--allowance", "0"


def ask(command, *options, status=0):
    """Returns the JSON, with the lines that told of each plan. The jobs are copied to the working folder."""
    shutil.copytree(JOBS, ".", dirs_exist_ok=True)
    done = plan("--fix", "--json", *options, *words_of(command), status=status)
    return json.loads(done.stdout) | {"plans": _OF_A_PLAN.findall(done.stderr)}


def words_of(command):
    return [sys.executable if word == "python" else word for word in shlex.split(command)]


def apply(fix, command):
    """Returns the command to run then."""
    if fix["patch"]:
        subprocess.run(["patch", "-p0", "--binary", "-i", fix["patch"]], check=True, capture_output=True)
    return fix["command"] or command


def update_of(command):
    """Returns how far each weight and buffer has moved."""
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(words_of(command), env=env, capture_output=True, text=True, timeout=300)
    assert not done.returncode, done.stderr[-3000:]
    return torch.load("last.pt") - torch.load("first.pt")


def share_off(before, after):
    assert before.norm() > 0
    return ((after - before).norm() / before.norm()).item()
