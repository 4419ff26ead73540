"""Host memory that grows while no tensor explains it. Each message says only what the counters have shown."""

import sys
from collections.abc import Callable, Sequence
from itertools import accumulate

from lightning_memviz.capture.counters import ProcessMemory
from lightning_memviz.findings.leaks.holders import Holding
from lightning_memviz.findings.leaks.scans import Rise, Scan, batches_got_longer, steady_rise
from lightning_memviz.model.units import MIB, format_size

MIN_BYTES = 32 * MIB
MIN_BATCHES = 36
SETTLED_AFTER = 10  # batches; before that, libraries load and caches fill
_MANY_FIGURES = 20
_SLACK = 16  # times the peak


def in_main_process(scans: Sequence[Scan], host_peak: int) -> Rise | None:
    """``host_peak`` is the largest traced peak on the host, which sets how much the C allocator's slack can vary."""
    scans = [each for each in scans if each.count >= SETTLED_AFTER]
    tensors = [each.host_tensor_bytes for each in scans]
    # Freed tensors' pages often stay with the process, so the most that tensors ever held is taken off.
    most = list(accumulate(tensors, max))
    sizes = [each.host.anonymous - held for each, held in zip(scans, most, strict=True)]
    floor = max(MIN_BYTES, host_peak // 2, 2 * (max(tensors, default=0) - min(tensors, default=0)))
    rise = steady_rise(scans, sizes, floor, MIN_BATCHES)
    if not rise or not _was_allocated(scans[rise.first].host, scans[-1].host):
        return None
    # A longer batch does not fit into the gaps that a shorter one left, so the C allocator's slack grows with it.
    is_slack = batches_got_longer(scans[rise.first :]) and rise.growth < _SLACK * host_peak
    return None if is_slack else rise


def describe_main_process(rise: Rise, buffers: dict[str, Holding], long_graphs: Sequence[str]) -> str:
    pylab = sys.modules.get("matplotlib._pylab_helpers")
    figures = len(pylab.Gcf.figs) if pylab else 0
    piles = {path: held for path, held in buffers.items() if 3 * held.size >= rise.growth and held.tensors >= 8}
    if figures >= _MANY_FIGURES:
        cause = f"matplotlib has {figures:,} figures open: call plt.close() on each."
    elif piles:
        path = max(piles, key=lambda path: piles[path].tensors)
        cause = (
            f"{path} holds {piles[path].tensors:,} NumPy arrays or byte strings, of {format_size(piles[path].size)}."
        )
    elif long_graphs:
        cause = f"{long_graphs[0]} keeps an autograd graph that is too long to scan: call .detach() before storing."
    else:
        cause = "No holder was found. tracemalloc shows what Python allocates, and memray what native libraries do."
    return f"The main process {_grew(rise)}, and no tensor that can be reached explains it. {cause}"


def in_workers(scans: Sequence[Scan]) -> tuple[Rise, str] | None:
    """Of the latest DataLoader workers. Each epoch may have new ones."""
    latest = scans[-1].workers.keys() if scans else set()
    scans = [each for each in scans if latest and each.workers.keys() == latest and each.count >= SETTLED_AFTER]
    totals = [ProcessMemory(*map(sum, zip(*each.workers.values(), strict=True))) for each in scans]

    def rise_of(measure: Callable[[ProcessMemory], int]) -> Rise | None:
        return steady_rise(scans, list(map(measure, totals)), MIN_BYTES, MIN_BATCHES)

    if (rise := rise_of(lambda memory: memory.anonymous)) and _was_allocated(totals[rise.first], totals[-1]):
        return rise, (
            f"The DataLoader's workers {_grew(rise)}. They allocated it themselves: look for a cache or a list in "
            "the data set, its transforms or collate_fn."
        )
    # A page that a fork copies was resident before, so only its being private is new.
    if rise := rise_of(lambda memory: memory.private - memory.mapped - memory.anonymous):
        return rise, (
            f"The DataLoader's workers {_grew(rise)}, by copy-on-read: reading a Python object changes its reference "
            "count, so each worker copies the pages of the data set's lists and dicts. Keep that data in a NumPy "
            "array or a tensor."
        )
    return None


def _was_allocated(before: ProcessMemory, after: ProcessMemory) -> bool:
    """A buffer that was allocated earlier becomes resident as it is filled, and takes no new address space."""
    return 2 * (after.allocated - before.allocated) >= after.anonymous - before.anonymous


def _grew(rise: Rise) -> str:
    return f"grew by {format_size(rise.growth)} in {rise.batches:,} batches ({format_size(rise.rate)} a batch)"
