"""What `run` tells the job's processes through the environment, and what they tell it through a file of notes."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

# DeepSpeed passes the variables that begin with PYTHON on to its other nodes, through a shell. So the value is in hex.
VARIABLE = "PYTHON_LIGHTNING_MEMVIZ_RUN"
_NOTES = "LIGHTNING_MEMVIZ_NOTES"
MEASURED, TORCH, OPTIMIZER, TRAINER, _UNREACHABLE = "measured", "torch", "optimizer", "trainer", "unreachable"
# How far the job came. The first of these that was noted counts.
_REASONS = {
    TRAINER: "A Lightning Trainer was made, but it never ran.",
    OPTIMIZER: "An optimizer was made, but no model was called and no step was taken.",
    TORCH: "On this machine torch was imported, but no torch.nn.Module with parameters was called.",
    _UNREACHABLE: "Install lightning-memviz for the Python that the job uses:",
}
_NO_TORCH = (
    "No Python process on this machine had imported torch when the command ended. "
    "One that lacks lightning-memviz, or that is started with an empty environment, is not seen."
)


class Settings(NamedTuple):
    options: dict[str, Any]  # the arguments of a callback
    folder: str  # for a loop with no Trainer, if the options have none
    notes: str  # the path of a file that exists until the job has been measured, or has ended
    process: int  # the id of the one that `run` has become

    def environment(self) -> dict[str, str]:
        """Returns the variables to add."""
        return {**way_into_each_python(self.notes), VARIABLE: json.dumps(self).encode().hex()}


def way_into_each_python(notes: str) -> dict[str, str]:
    """PYTHONPATH reaches a Python that has not read our `.pth` file. If it lacks the package, it tells ``notes``."""
    paths = filter(None, [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), _NOTES: notes}


def read() -> Settings | None:
    """Returns None in a process that is to be left alone."""
    if VARIABLE not in os.environ:
        return None
    return Settings(*json.loads(bytes.fromhex(os.environ[VARIABLE])))


def leave_children_alone() -> None:
    """All ranks have been started by the time that one of them trains."""
    os.environ.pop(VARIABLE, None)


def note(event: str) -> None:
    if given := read():
        with contextlib.suppress(OSError):  # the file is missing on other machines
            notes = os.open(given.notes, os.O_WRONLY | os.O_APPEND)
            os.write(notes, f"{event}\n".encode())
            os.close(notes)


def noted(notes: str) -> dict[str, str] | None:
    """Returns each event with its detail, or None once they have been reported."""
    try:
        lines = Path(notes).read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return None
    return {event: detail for event, _, detail in (line.partition(" ") for line in lines)}


def report(notes: str) -> None:
    """Says why, if nothing was measured."""
    events = noted(notes)
    Path(notes).unlink(missing_ok=True)
    if events is None or MEASURED in events:
        return
    reasons = [f"{reason} {events[event]}".strip() for event, reason in _REASONS.items() if event in events]
    print("lightning-memviz: found no training to measure.", [*reasons, _NO_TORCH][0], file=sys.stderr)
