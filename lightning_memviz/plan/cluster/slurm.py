"""Gives the variables that Slurm would give to a job, and to the first task of one of its steps."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

from lightning_memviz.plan.cluster import options

_FLAGS = (
    *("-H", "-I", "-K", "-O", "-Q", "-W", "-X", "-k", "-l", "-s", "-u", "-v", "--contiguous", "--disable-status"),
    *("--exact", "--exclusive", "--get-user-env", "--hold", "--immediate", "--kill-on-bad-exit", "--label"),
    *("--multi-prog", "--nice", "--no-kill", "--no-requeue", "--overcommit", "--overlap", "--oversubscribe"),
    *("--parsable", "--preserve-env", "--propagate", "--pty", "--quiet", "--requeue", "--spread-job", "--test-only"),
    *("--unbuffered", "--use-min-nodes", "--verbose", "--container-mount-home", "--no-container-mount-home"),
    *("--container-writable", "--container-remap-root", "--no-container-remap-root", "--no-container-entrypoint"),
)
_LONG_NAMES = {"-N": "--nodes", "-n": "--ntasks", "-c": "--cpus-per-task", "-G": "--gpus", "-a": "--array"}
_LONG_NAMES |= {"-D": "--chdir", "-J": "--job-name", "--tasks-per-node": "--ntasks-per-node"}
HOST = "localhost"  # the name of every node


def split(program: str, words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the options by their long names, and the command."""

    def values_of(option: str) -> int:
        is_flag = option in _FLAGS or (program == "sbatch" and option == "--wait")
        has_its_value = not option.startswith("--") and len(option) > 2  # as in -N4
        return int(not is_flag and not has_its_value)

    given, command = options.split(words, values_of)
    found = {}
    for name, value in given.items():
        if not name.startswith("--"):
            name, value = name[:2], name[2:] or value
        found[_LONG_NAMES.get(name, name)] = value
    return found, command


def directives(script: str) -> dict[str, str]:
    """Returns the options in the `#SBATCH` lines of a script. Slurm reads none after the first command."""
    found: dict[str, str] = {}
    for line in map(str.strip, script.splitlines()):
        if line and not line.startswith("#"):
            break
        if line.startswith("#SBATCH"):
            given, _ = split("sbatch", shlex.split(line.removeprefix("#SBATCH"), comments=True))
            found |= given
    return found


def variables(given: Mapping[str, str], of_the_job: Mapping[str, str]) -> dict[str, str]:
    """``of_the_job`` has the variables of the job that a step is in, if it is in one."""

    def number(option: str, variable: str = "") -> int:
        return _count(given.get(option) or of_the_job.get(variable, ""))

    nodes = number("--nodes", "SLURM_NNODES") or 1
    tasks = number("--ntasks") or nodes * number("--ntasks-per-node", "SLURM_NTASKS_PER_NODE")
    if not tasks and "--nodes" not in given:
        tasks = _count(of_the_job.get("SLURM_NTASKS", ""))
    tasks = tasks or nodes
    tasks_a_node = max(tasks // nodes, 1)
    gpus = number("--gpus-per-node") or _gpus_in(given.get("--gres", "")) or number("--gpus") // nodes
    gpus = gpus or number("--gpus-per-task") * tasks_a_node

    found = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")
    found |= dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), "1")
    found |= dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(nodes))
    found |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(tasks))
    found |= dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), HOST)
    found["SLURM_LAUNCH_NODE_IPADDR"] = "127.0.0.1"
    found["SLURM_TASKS_PER_NODE"] = str(tasks_a_node)
    found["SLURM_SUBMIT_DIR"] = of_the_job.get("SLURM_SUBMIT_DIR", os.getcwd())
    found["SLURM_JOB_NAME"] = given.get("--job-name") or of_the_job.get("SLURM_JOB_NAME", "plan")
    for option in ("--ntasks-per-node", "--cpus-per-task", "--gpus-per-node", "--gpus-per-task", "--gpus"):
        if option in given:
            found["SLURM_" + option[2:].upper().replace("-", "_")] = given[option]
    if "--array" in given:
        found["SLURM_ARRAY_JOB_ID"] = "1"
        found["SLURM_ARRAY_TASK_ID"] = re.split(r"\D", given["--array"])[0]
    if gpus:
        found["SLURM_GPUS_ON_NODE"] = str(gpus)
        found["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    return found


def _count(written: str) -> int:
    """Reads the 4 in "4", in a range such as "2-4", and in "a100:4". It is 0 if there is none."""
    last = re.split(r"[:-]", written)[-1]
    return int(last) if last.isdecimal() else 0


def _gpus_in(resources: str) -> int:
    for resource in resources.split(","):
        if resource.startswith("gpu"):
            return _count(resource) or 1
    return 0
