"""The second pass ends the blocks whose free was not recorded."""

import numpy as np

from lightning_memviz.model.labels import COMMUNICATION
from lightning_memviz.replay.draft import Draft


def end_blocks_that_the_last_scan_missed(draft: Draft) -> None:
    """Ends the scanned blocks that are gone at the last scan.

    A storage can be freed by resizing it to nothing, as FSDP does. No weak reference sees that.
    """
    if draft.is_exact or not draft.recording.scans:
        return
    blocks = draft.blocks
    last_event = draft.event_count - 1
    found = draft.recording.scans[-1].storages.get(draft.device, {})
    from_an_earlier_scan = blocks.from_scan & (blocks.allocated_at < last_event)
    for block in np.flatnonzero(from_an_earlier_scan & draft.outlives_batch()).tolist():
        if int(blocks.address[block]) in found:
            continue
        is_communication = block in draft.names and draft.names[block][0].category == COMMUNICATION
        if is_communication or not draft.is_measured:
            blocks.freed_at[block] = last_event


def end_blocks_where_the_total_falls(draft: Draft) -> None:
    """Ends the blocks that explain a fall of the allocator's total.

    A profiler has no event for a free on a thread that it does not follow, but the next total shows it.
    """
    if draft.totals is None or not draft.is_measured:
        return
    blocks = draft.blocks
    candidates = np.flatnonzero(draft.left_behind() | blocks.overwritten).tolist()
    if not candidates:
        return
    candidates.sort(key=lambda block: -blocks.size[block])
    excess = draft.totals - blocks.totals(draft.event_count)
    falls = -np.diff(excess, prepend=0)
    for event in np.flatnonzero(falls > 0).tolist():
        unexplained = falls[event]
        freed = []
        for block in candidates:
            if blocks.allocated_at[block] < event < blocks.freed_at[block] and blocks.size[block] <= unexplained:
                unexplained -= blocks.size[block]
                freed.append(block)
        if not unexplained:
            blocks.freed_at[freed] = event
