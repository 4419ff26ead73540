"""Reads a file of ``torch.cuda.memory._dump_snapshot`` into a capture, through the same replay as a live batch."""

from typing import Any

import numpy as np

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.capture import Capture, Setup, Trace
from lightning_memviz.model.events import PhaseChange, Recording
from lightning_memviz.model.failure import FailedAllocation
from lightning_memviz.model.gaps import Gap, GapKind
from lightning_memviz.model.labels import (
    IN_BACKWARD,
    IN_FORWARD,
    IN_OPTIMIZER,
    IN_OTHER,
    OTHER,
    PHASES,
    STEP_METHODS,
    TRAIN,
)
from lightning_memviz.model.position import Position
from lightning_memviz.model.units import MIB
from lightning_memviz.replay import allocator_history, replay
from lightning_memviz.replay.allocator_history import Snapshot
from lightning_memviz.replay.draft import Draft

_SEGMENT_SLACK = 20 * MIB  # the most that torch takes from the device beyond a request


def is_snapshot(document: Any) -> bool:
    return isinstance(document, dict) and "segments" in document and "device_traces" in document


def to_capture(snapshot: Snapshot, name: str) -> tuple[Capture, list[FailedAllocation]]:
    """Returns the capture, and the allocations whose failure ended the history."""
    try:
        return _capture(snapshot, name)
    except MemvizError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise MemvizError(f"the snapshot is damaged ({error!r})") from error


def _capture(snapshot: Snapshot, name: str) -> tuple[Capture, list[FailedAllocation]]:
    devices = allocator_history.read_devices(snapshot)
    if not devices:
        raise MemvizError("the snapshot is empty: the process had allocated nothing on a GPU")
    main = max(devices, key=lambda device: (len(devices[device].events), len(devices[device].initial or ())))
    capture = Capture(name, 0.0, finished=True, setup=Setup(name, "CUDA memory snapshot", device=main))
    capture.setup.expandable_segments = devices[main].expandable_segments

    tables = []
    failures = []
    for device, recorded in devices.items():
        entries = snapshot["device_traces"][int(device.partition(":")[2])]
        times = allocator_history.entry_times(entries) or [0]
        changes = _phase_changes(entries, times)
        failure = _last_failure(device, entries)
        recording = Recording(times[0] - 1, devices={device: recorded}, spans=[*changes], complete=not failure)
        (table,) = replay(recording, [_LongLivedBlocks(changes)])
        table.measured = bool(recorded.events or failure)
        tables.append(table)
        if failure:
            failures.append(failure)
    capture.traces.append(Trace(0, Position(TRAIN, 0), tables, complete=not failures))

    if any(table.measured for table in tables):
        capture.note_gap(Gap(GapKind.SNAPSHOT))
    else:
        capture.note_gap(Gap(GapKind.SNAPSHOT_WITHOUT_HISTORY))
    return capture, failures


class _LongLivedBlocks:
    """This pass finds the model's state.

    No scan names it here. It is what outlives the phase that allocated it, but for activations.
    """

    def __init__(self, changes: list[PhaseChange]) -> None:
        self._changes = changes

    def repair(self, draft: Draft) -> None:
        pass

    def classify(self, draft: Draft) -> None:
        if not self._changes:
            return
        blocks = draft.blocks
        starts = [each.start for each in self._changes]
        after_the_end = -1
        segment = np.append(np.searchsorted(starts, draft.times, "right"), after_the_end)  # of each event
        segment_phases = np.array([IN_OTHER, *(each.phase for each in self._changes), IN_OTHER])
        phase = segment_phases[segment]
        made_in = phase[blocks.allocated_at]
        freed_in = phase[blocks.freed_at]
        is_activation = (made_in == IN_FORWARD) | ((made_in == IN_OTHER) & (freed_in == IN_BACKWARD))

        # A block that lives through two backwards, as cuBLAS's workspace does, is no activation.
        ends_a_backward = (phase[:-2] == IN_BACKWARD) & (phase[1:-1] != IN_BACKWARD)
        last_event = len(phase) - 2
        ends = np.append(np.flatnonzero(ends_a_backward), last_event)
        backwards_lived = np.searchsorted(ends, blocks.freed_at) - np.searchsorted(ends, blocks.allocated_at)
        is_activation &= backwards_lived < 2

        outlives_its_phase = segment[blocks.allocated_at] != segment[blocks.freed_at]
        blocks.category[outlives_its_phase & ~is_activation] = OTHER


def _phase_changes(entries: list[dict[str, Any]], times: list[int]) -> list[PhaseChange]:
    """Reads the phases from the stack of each allocation, if stacks were recorded."""
    stacks = []
    for time, entry in zip(times, entries, strict=False):
        if entry["action"] == "alloc":
            stacks.append((time, entry.get("frames")))
    if not any(frames for _, frames in stacks):
        return []
    changes: list[PhaseChange] = []
    for time, frames in stacks:
        phase = _phase_of(frames or [])
        if not changes or phase != changes[-1].phase:
            changes.append(PhaseChange(time, time, phase))
    return changes


def _phase_of(frames: list[dict[str, Any]]) -> int:
    """Returns the phase that a stack is in.

    The innermost frame comes first. Backward has a thread of its own, whose stack does not begin in a script.
    """
    python = [frame for frame in frames if frame["filename"].endswith((".py", ">"))]
    paths = [frame["filename"].replace("\\", "/") for frame in python]
    if not python or "/torch/" in paths[-1]:
        return IN_BACKWARD
    for frame, path in zip(python, paths, strict=True):
        if frame["name"] in ("forward", *STEP_METHODS):
            return IN_FORWARD
        if "/torch/autograd/" in path:
            return IN_OTHER  # the gradient that backward starts from
        if "/torch/optim/" in path:
            return IN_OPTIMIZER
    return IN_OTHER


def _last_failure(device: str, entries: list[dict[str, Any]]) -> FailedAllocation | None:
    """Returns the last failed allocation, or None if the program went on to allocate after it."""
    attempts = (entry for entry in reversed(entries) if entry["action"] in ("alloc", "oom"))
    last = next(attempts, None)
    if not last or last["action"] != "oom":
        return None
    size = int(last["size"])
    free = int(last["device_free"])
    phase = IN_OTHER
    if any(entry.get("frames") for entry in entries):
        phase = _phase_of(last.get("frames") or [])
    had_a_limit = free >= size + _SEGMENT_SLACK  # as from set_per_process_memory_fraction, which is not recorded
    if had_a_limit:
        return FailedAllocation(device, size, None, PHASES[phase])
    return FailedAllocation(device, size, free, PHASES[phase])
