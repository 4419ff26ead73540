"""The allocator's total on the device, growing while no holder explains it."""

from collections import Counter
from collections.abc import Sequence

from lightning_memviz.findings.leaks.host_growth import SETTLED_AFTER
from lightning_memviz.findings.leaks.scans import Rise, Scan, busiest_stage, steady_rise
from lightning_memviz.model.labels import OTHER, WORKSPACE
from lightning_memviz.model.run import Trace
from lightning_memviz.model.units import MIB, format_size
from lightning_memviz.model.view import TableView

MIN_BYTES = 4 * MIB
MIN_BATCHES = 60


def find(scans: Sequence[Scan]) -> tuple[Rise, str] | None:
    """With the stage in which it grows."""
    scans = [each for each in scans if each.count >= SETTLED_AFTER]
    sizes = [each.unexplained_bytes for each in scans]
    if not (rise := steady_rise(scans, sizes, MIN_BYTES, MIN_BATCHES)):
        return None
    stage = busiest_stage(scans[rise.first :], sizes[rise.first :])
    return (rise, stage) if stage else None


def surviving_line(trace: Trace, device: str) -> str | None:
    """The line whose blocks outlive the batch with no owner. One that only replaces an older block does not count."""
    sizes: Counter[str] = Counter()
    for table in (each for each in trace.tables if each.device == device):
        view, described = TableView(table), table.described()
        unnamed = view.blocks.select(view.blocks.category == OTHER)
        replaced = Counter(unnamed.size[(unnamed.allocated_at == 0) & (unnamed.freed_at < view.event_count)].tolist())
        left = unnamed.select((unnamed.allocated_at > 0) & (unnamed.freed_at == view.event_count))
        for size, tensor, description in zip(left.size.tolist(), left.tensor, left.description, strict=True):
            replaced[size] -= 1
            if replaced[size] < 0 and table.tensors[tensor] != WORKSPACE and described[description].source:
                sizes[described[description].source] += size
    return max(sizes, key=sizes.__getitem__, default=None)


def describe(device: str, rise: Rise, stage: str, line: str | None) -> str:
    where = f" The blocks that survive their batch are allocated at {line}." if line else ""
    return (
        f"What is allocated on {device} grows by {format_size(rise.rate)} a batch in stage {stage}, and has grown by "
        f"{format_size(rise.growth)}. No holder was found, so native code or an autograd graph may keep it.{where}"
    )


def when_full(scans: Sequence[Scan], rate: int) -> str:
    """A sentence with a space before it, or nothing if the device's size is not known."""
    first, last = scans[len(scans) // 2], scans[-1]
    device = last.device
    if not rate or device.capacity is None or device.max_allocated is None:
        return ""
    batches = max(device.capacity - (device.outside or 0) - device.max_allocated, 0) // rate
    minutes = batches * (last.seconds - first.seconds) / max(last.count - first.count, 1) / 60
    duration = (
        f"{minutes / 60:,.1f} hours" if minutes > 120 else f"{minutes:.0f} min" if minutes >= 1 else "under a minute"
    )
    return f" At this rate the device is full in about {batches:,} batches ({duration})."
