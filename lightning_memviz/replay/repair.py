"""The second pass: ends the blocks whose free was not recorded."""

import numpy as np

from lightning_memviz.model.labels import COMMUNICATION
from lightning_memviz.replay.draft import Draft


def end_blocks_that_the_last_scan_missed(draft: Draft) -> None:
    """A storage can be freed by resizing it to nothing, as FSDP does. No weak reference sees that."""
    if draft.is_exact or not draft.recording.scans:
        return
    blocks, last_event = draft.blocks, draft.event_count - 1
    found = draft.recording.scans[-1].storages.get(draft.device, {})
    for block in np.flatnonzero(
        blocks.from_scan & draft.outlives_batch() & (blocks.allocated_at < last_event)
    ).tolist():
        if int(blocks.address[block]) not in found:
            is_communication = block in draft.names and draft.names[block][0].category == COMMUNICATION
            if is_communication or not draft.is_measured:
                blocks.freed_at[block] = last_event


def end_blocks_where_the_total_falls(draft: Draft) -> None:
    """A profiler has no event for a free on a thread that it does not follow, but the next total shows it."""
    if draft.totals is None or not draft.is_measured:
        return
    blocks = draft.blocks
    candidates = sorted(
        np.flatnonzero(draft.left_behind() | blocks.overwritten).tolist(), key=lambda at: -blocks.size[at]
    )
    falls = -np.diff(draft.totals - blocks.totals(draft.event_count), prepend=0)
    for event in np.flatnonzero(falls > 0).tolist() if candidates else ():
        unexplained, freed = falls[event], []
        for block in candidates:
            if blocks.allocated_at[block] < event < blocks.freed_at[block] and blocks.size[block] <= unexplained:
                unexplained -= blocks.size[block]
                freed.append(block)
        if not unexplained:
            blocks.freed_at[freed] = event
