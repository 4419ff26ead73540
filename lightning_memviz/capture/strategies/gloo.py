"""Every strategy needs this repair on the CPU, where gloo runs the collectives."""

import numpy as np

from lightning_memviz.replay.draft import Draft
from lightning_memviz.replay.phases import Activity


def end_lost_buffers(draft: Draft) -> None:
    """Ends the buffers of collectives whose free was lost.

    A free is not recorded when one of gloo's threads drops the last reference.

    That happens only if the caller let go first, which is mostly right after the collective. So such a block is taken
    to end with the communication that allocated it.
    """
    if draft.is_exact:
        return
    blocks = draft.blocks
    activity = draft.running.activity
    has_no_free = draft.left_behind() | blocks.overwritten
    is_communication = activity[blocks.allocated_at] != Activity.COMPUTING
    lost = has_no_free & is_communication & draft.unnamed()
    computing = np.flatnonzero(activity == Activity.COMPUTING)  # the entry for the time after the batch is one
    ends = computing[np.searchsorted(computing, blocks.allocated_at[lost])]
    blocks.freed_at[lost] = np.minimum(blocks.freed_at[lost], ends)
