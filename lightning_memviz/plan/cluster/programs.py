"""What each of a cluster's programs does in a plan."""

import itertools
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from lightning_memviz.model.notes import Note, NoteKind
from lightning_memviz.model.units import MIB
from lightning_memviz.plan import ranks
from lightning_memviz.plan.cluster import options, slurm
from lightning_memviz.plan.protocol import RUN_FOLDER, Request, note_on_the_way, scratch_folder

_MPI_PAIRS = ("-mca", "--mca", "-genv", "-env", "--prtemca")  # each has a name and a value
_MPI_FLAGS = ("allow-run-as-root", "oversubscribe", "tag-output", "report-bindings", "use-hwthread-cpus", "l", "v", "q")


def run(name: str, words: list[str]) -> None:
    _PROGRAMS[name](words)


def _become(command: list[str], variables: Mapping[str, str]) -> NoReturn:
    if not command:
        sys.exit("A plan found no command to run.")
    try:
        os.execvpe(command[0], command, {**os.environ, **variables})
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")


def _sbatch(words: list[str]) -> None:
    given, command = slurm.split("sbatch", words)
    if "--wrap" in given:
        _become(["/bin/sh", "-c", given["--wrap"]], slurm.variables(given, {}))
    if command:
        script = Path(command[0]).read_text(errors="replace")
        command[0] = os.path.abspath(command[0])
    else:
        script = sys.stdin.read()
        command = ["-c", script]
    given = slurm.directives(script) | given
    variables = slurm.variables(given, {})
    os.chdir(given.get("--chdir", "."))
    interpreter = ["bash"]
    if script.startswith("#!"):
        interpreter = script[2:].splitlines()[0].split()
    # A login shell would set PATH anew, without these programs.
    _become([word for word in interpreter if word not in ("-l", "--login")] + command, variables)


def _srun(words: list[str]) -> None:
    given, command = slurm.split("srun", words)
    variables = slurm.variables(given, os.environ)
    variables["SLURM_STEP_NUM_TASKS"] = variables["SLURM_NTASKS"]
    variables["SLURM_STEP_NUM_NODES"] = variables["SLURM_NNODES"]
    variables["SLURM_STEP_NODELIST"] = slurm.HOST
    os.chdir(given.get("--chdir", "."))
    _become(command, variables)


def _scontrol(words: list[str]) -> None:
    """Scripts ask it for the names of their nodes."""
    if words[:1] == ["show"] and " ".join(words[1:]).startswith("hostname"):
        for _ in range(int(os.environ.get("SLURM_NNODES", 1))):
            print(slurm.HOST)


def _module(words: list[str]) -> None:
    """A cluster has this as a function of the shell, which comes first. Elsewhere there is nothing to load."""


def _ssh(words: list[str]) -> None:
    """Runs a launcher, or a question for the host's name. Any other command was meant for the other host's files."""

    def values_of(option: str) -> int:
        return int(len(option) == 2 and option[1] in "BbcDEeFIiJLlmOoPpQRSWw")

    _, (host, *command) = options.split(words, values_of)
    line = " ".join(command)
    if line == "hostname -I":
        print("127.0.0.1")
    elif line == "hostname":
        print(slurm.HOST)
    elif any(word in line for word in ("python", "torchrun", "accelerate", "deepspeed")):
        _become(["bash", "-c", line], {})
    else:
        sys.exit(f"ssh: a plan contacts no other host, so it did not run this on {host}: {line}")


def _pdsh(words: list[str]) -> None:
    _, command = options.split(words, lambda option: int(option in ("-f", "-w", "-R", "-l", "-t", "-u", "-x")))
    _become(["bash", "-c", " ".join(command).replace("%n", "0")], {})


def _mpirun(words: list[str]) -> None:
    variables: dict[str, str] = {}

    def values_of(option: str) -> int:
        if option in _MPI_PAIRS:
            return 2
        return int(option.lstrip("-") not in _MPI_FLAGS)

    given, command = options.split(words, values_of)
    own_words = words[: len(words) - len(command)]
    for option, value in itertools.pairwise(own_words):
        name, equals, content = value.partition("=")
        if option == "-x" and equals:
            variables[name] = content
    counts = [given[name] for name in ("-np", "--np", "-n", "--n", "-c") if name in given]
    size = next(iter(counts), os.environ.get("SLURM_NTASKS", "1"))
    variables |= dict.fromkeys(("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "PMI_RANK"), "0")
    variables |= dict.fromkeys(("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"), size)
    variables["OMPI_COMM_WORLD_LOCAL_SIZE"] = str(ranks.on_one_node(int(size)))
    _become(command, variables)


def _nvidia_smi(words: list[str]) -> None:
    """Answers the questions that scripts ask to count their GPUs and to choose their settings."""
    request = Request.load(scratch_folder() / RUN_FOLDER)
    gpu = request.machine.gpu
    given, _ = options.split(words, lambda option: int(option in ("--query-gpu", "--format", "-i", "--id")))
    if "--query-gpu" not in given:
        for index in range(ranks.visible_gpus(request.gpus)):
            print(f"GPU {index}: {gpu.card.name} (UUID: GPU-{index})")
        return
    fields = given["--query-gpu"].split(",")
    style = given.get("--format", "")
    unit = "" if "nounits" in style else " MiB"
    known = dict.fromkeys(("name", "gpu_name"), gpu.card.name)
    known |= dict.fromkeys(("memory.total", "memory.free"), f"{gpu.capacity // MIB}{unit}")
    known |= {"memory.used": f"0{unit}", "compute_cap": str(gpu.card.capability / 10)}
    count = ranks.visible_gpus(request.gpus)
    if "noheader" not in style:
        print(", ".join(fields))
    for index in range(1 if given.keys() & {"-i", "--id"} else count):
        known |= {"index": str(index), "count": str(count)}
        print(", ".join(known.get(field.strip(), "0") for field in fields))
    if any("memory" in field for field in fields):
        note_on_the_way(Note(NoteKind.READS_THE_CARD, "nvidia-smi"))


_PROGRAMS: dict[str, Callable[[list[str]], None]] = {
    "sbatch": _sbatch,
    "srun": _srun,
    "scontrol": _scontrol,
    "module": _module,
    "ssh": _ssh,
    "pdsh": _pdsh,
    "mpirun": _mpirun,
    "mpiexec": _mpirun,
    "nvidia-smi": _nvidia_smi,
}
