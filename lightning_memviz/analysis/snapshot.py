"""Reads a file of ``torch.cuda.memory._dump_snapshot`` into a capture, through the same replay as a live batch."""

from typing import Any

from lightning_memviz import allocator_history
from lightning_memviz.allocator_history import Snapshot
from lightning_memviz.analysis import postmortem
from lightning_memviz.analysis.book import Book
from lightning_memviz.analysis.replay import replay
from lightning_memviz.errors import MemvizError
from lightning_memviz.events import Failure, Kind, Recording, Span
from lightning_memviz.records import (
    IN_BACKWARD,
    IN_FORWARD,
    IN_OPTIMIZER,
    NOT_MEASURED,
    PHASES,
    TRAIN,
    Capture,
    Finding,
    Ledger,
    Position,
    Setup,
    Trace,
)

_FORWARD_FUNCTIONS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


def is_snapshot(document: Any) -> bool:
    return isinstance(document, dict) and "segments" in document and "device_traces" in document


def to_capture(snapshot: Snapshot, name: str) -> Capture:
    try:
        return _capture(snapshot, name)
    except MemvizError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise MemvizError(f"the snapshot is damaged ({error!r})") from error


def _capture(snapshot: Snapshot, name: str) -> Capture:
    devices = allocator_history.read_devices(snapshot)
    if not devices:
        raise MemvizError("the snapshot is empty: the process had allocated nothing on a GPU")
    main = max(devices, key=lambda device: (len(devices[device].time), len(devices[device].initial or ())))
    capture = Capture(name, 0.0, finished=True)
    capture.setup = Setup(name, "CUDA memory snapshot", device=main, expandable_segments=devices[main].expandable)

    ledgers, complete = [], True
    for device, events in devices.items():
        entries = snapshot["device_traces"][int(device.partition(":")[2])]
        times = allocator_history.entry_times(entries) or [0]
        failure = _last_failure(entries)
        measured = {device} if events.time or failure else set()
        recording = Recording(times[0] - 1, times[-1], [], measured, {device: events}, _phases(entries, times))
        (ledger,) = replay(recording, complete=not failure)
        ledgers.append(ledger)
        if failure:
            complete = False
            capture.findings.append(_post_mortem(ledger, failure, events.expandable))
    capture.traces.append(Trace(0, Position(TRAIN, 0), ledgers, complete=complete))

    if any(ledger.measured for ledger in ledgers):
        message = (
            "A snapshot names no layers and no steps, so all of it is one batch. "
            "What was allocated before it or outlives it, such as parameters and optimizer state, is in `other`."
        )
    else:
        message = "The snapshot has no history, and so no peak: call torch.cuda.memory._record_memory_history() first."
    capture.findings.append(Finding(NOT_MEASURED, 0, "", None, message))
    return capture


def _phases(entries: list[dict[str, Any]], times: list[int]) -> list[Span]:
    """From the stack of each allocation, if stacks were recorded."""
    stacks = [
        (time, each.get("frames")) for time, each in zip(times, entries, strict=False) if each["action"] == "alloc"
    ]
    spans: list[Span] = []
    for time, frames in stacks if any(frames for _, frames in stacks) else ():
        phase = _phase_of(frames or [])
        if not spans or phase != spans[-1].first:
            spans.append(Span(time, time, Kind.PHASE, None, phase))
    return spans


def _phase_of(frames: list[dict[str, Any]]) -> int:
    """The innermost frame comes first. Backward has a thread of its own, whose stack does not begin in a script."""
    python = [frame for frame in frames if frame["filename"].endswith((".py", ">"))]
    paths = [frame["filename"].replace("\\", "/") for frame in python]
    if not python or "/torch/" in paths[-1]:
        return IN_BACKWARD
    for frame, path in zip(python, paths, strict=True):
        if frame["name"] in _FORWARD_FUNCTIONS:
            break
        if "/torch/optim/" in path:
            return IN_OPTIMIZER
    return IN_FORWARD


def _last_failure(entries: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The entry of a failed allocation, unless the program went on to allocate after it."""
    last = next((entry for entry in reversed(entries) if entry["action"] in ("alloc", "oom")), None)
    return last if last and last["action"] == "oom" else None


def _post_mortem(ledger: Ledger, entry: dict[str, Any], expandable: bool) -> Finding:
    book, moment = Book(ledger), ledger.failed_at or 0
    assert book.reserved_at is not None
    failure = Failure(ledger.device, int(entry["size"]), PHASES[_phase_of(entry.get("frames") or [])], None, "")
    if not entry.get("frames"):
        failure = failure._replace(phase=PHASES[book.phase_at[moment]])
    idle = int(min(book.reserved_at[moment], book.reserved_at[-1]) - book.level[moment])
    pool = postmortem.Pool(max(idle, 0), int(entry["device_free"]), expandable)
    return postmortem.account(failure, 0, None, "", postmortem.Held.from_ledger(ledger, moment), None, pool)
