"""Makes a run's allocations again with torch's own allocator, once for each amount of memory that it is given.

It is run as a plan's command, with those amounts as its arguments. For each it gives the most that was reserved.
"""

import json
import os
import pickle
import sys
from collections import defaultdict

import torch

from lightning_memviz.plan.protocol import ALLOCATIONS_FILE, REPLAYS_FILE, RUN_FOLDER, Request, scratch_folder
from lightning_memviz.plan.worker.emulation import device
from lightning_memviz.plan.worker.emulation.allocations import ALLOCATE, FREE, Allocations
from lightning_memviz.plan.worker.torch_private import settings


def main(rooms: list[int]) -> None:
    scratch = scratch_folder()
    capacity = Request.load(scratch / RUN_FOLDER).machine.gpu.capacity
    allocations: Allocations = pickle.loads((scratch / ALLOCATIONS_FILE).read_bytes())
    torch.cuda.init()
    settings.configure_the_allocator(allocations.settings)
    streams = defaultdict[int, int](settings.new_raw_stream, {0: 0})
    found = []
    for room in rooms:
        device.set_allowance(capacity - room)
        found.append(_most_reserved(allocations, streams))
    (scratch / RUN_FOLDER / REPLAYS_FILE).write_text(json.dumps(found))
    os._exit(0)


def _most_reserved(allocations: Allocations, streams: dict[int, int]) -> int:
    torch.cuda.empty_cache()
    device.forget_most_reserved()
    allocate, free = settings.raw_allocator()
    live: dict[int, int] = {}  # the new address of each block, by that in the run
    for action, address, size, stream in allocations.events:
        if action == ALLOCATE:
            live[address] = allocate(size, streams[stream])
        elif action != FREE:
            torch.cuda.empty_cache()
        elif address in live:
            free(live.pop(address))
    for address in live.values():
        free(address)
    return device.most_reserved()


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]])
