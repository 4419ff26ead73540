"""Gathers the evidence for an out-of-memory post-mortem."""

from lightning_memviz.analysis import postmortem
from lightning_memviz.analysis.job import Batch, worst_of
from lightning_memviz.analysis.postmortem import Held
from lightning_memviz.capture import counters, failure
from lightning_memviz.capture.inventory import Inventory
from lightning_memviz.capture.subject import Subject
from lightning_memviz.records import HOST, Capture, Finding, Position, Trace


def examine(
    error: BaseException,
    subject: Subject,
    capture: Capture,
    position: Position | None,
    shapes: str,
    trace: Trace | None,
) -> Finding:
    """``trace`` is that of the failed batch, if it was being traced."""
    inventory = Inventory(subject)
    failed = failure.read_failure(error, inventory.layers, subject.device)
    on_device = counters.DeviceCounters() if failed.device == HOST else counters.read_device(subject.device)

    ledgers = trace.ledgers if trace else []
    ledger = next((each for each in ledgers if each.device == failed.device and each.measured), None)
    if ledger and ledger.failed_at is not None:
        failed = postmortem.with_traced_place(failed, ledger, ledger.failed_at)
        held = Held.from_ledger(ledger, ledger.failed_at)
    else:
        census = inventory.everything(results=failure.local_values(error))
        held = Held.from_census(census.get(failed.device, {}).values(), on_device.allocated)

    whole = [each for each in capture.traces if each.complete]
    last = worst_of(Batch.of(capture, each, ledger) for each in whole[-1:] for ledger in each.ledgers)
    pool = None
    if on_device.allocated is not None and on_device.reserved is not None:
        # Unwinding may have freed some since; a trace knows what was held at the time.
        pool = (max(on_device.allocated, held.rows.total()), on_device.reserved)
    return postmortem.account(failed, capture.rank, position, shapes, held, last, pool)
