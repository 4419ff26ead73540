"""The series of scans, and the arithmetic that tells steady growth."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from lightning_memviz.capture.counters import DeviceCounters, ProcessMemory
from lightning_memviz.findings.leaks.holders import Holding, Holdings
from lightning_memviz.model.run import Growth, ScannedSize

_MAX_SCANS = 48
_MAX_PATHS = 256
_LONGER = 1.1


@dataclass
class Scan:
    batches: dict[str, int]  # finished so far, by stage
    holdings: Holdings
    seconds: float = 0
    batch_elements: int = 0  # of the latest batch
    host: ProcessMemory = field(default_factory=ProcessMemory)
    workers: dict[int, ProcessMemory] = field(default_factory=dict)  # by process id
    host_tensor_bytes: int = 0
    device: DeviceCounters = field(default_factory=DeviceCounters)
    unexplained_bytes: int = 0  # allocated on the device, and not found by the scan
    long_graphs: Sequence[str] = ()
    ends: set[str] = field(default_factory=set)  # the stages of which an epoch ended here

    @property
    def count(self) -> int:
        return sum(self.batches.values())

    def holding(self, path: str) -> Holding:
        return self.holdings.by_path.get(path) or Holding()


class Scans:
    def __init__(self) -> None:
        self.all: list[Scan] = []
        self.emptied: set[str] = set()  # the paths that have lost most of their bytes, or their oldest tensor

    def add(self, scan: Scan) -> None:
        paths = scan.holdings.by_path
        if self.all and len(self.emptied) < _MAX_PATHS:
            before = self.all[-1].holdings.by_path
            self.emptied.update(
                path for path in before if _knows(scan, path) and was_emptied(before[path], scan.holding(path))
            )
        if len(paths) > _MAX_PATHS:
            largest = sorted(paths, key=lambda path: -paths[path].size - 1024 * paths[path].nodes)[:_MAX_PATHS]
            scan.holdings = scan.holdings._replace(by_path={path: paths[path] for path in largest})
        self.all.append(scan)
        if len(self.all) > _MAX_SCANS:
            del self.all[1 : _MAX_SCANS // 2 : 2]

    def of(self, path: str) -> list[Scan]:
        """Those that can tell what the path holds."""
        return [scan for scan in self.all if _knows(scan, path)]

    def growth_of(self, path: str) -> Growth:
        return Growth(path, [ScannedSize(scan.count, scan.holding(path).size) for scan in self.of(path)])


def was_emptied(before: Holding, now: Holding) -> bool:
    lost_its_oldest = before.oldest is not None and before.oldest() is None and 1 < before.tensors != now.tensors
    return before.size > 2 * now.size or lost_its_oldest


def _knows(scan: Scan, path: str) -> bool:
    return not path.startswith(tuple(scan.holdings.unknown))


class Trend(NamedTuple):
    stage: str
    scans: Sequence[Scan]
    growth: int
    batches: int
    epochs: int
    rate: int


def rising_trend(scans: Sequence[Scan], sizes: Sequence[int]) -> Trend | None:
    """Since the sizes last fell: the stage whose batches best explain their rise, if that goes on."""
    since = max((index for index in range(1, len(sizes)) if sizes[index] < sizes[index - 1]), default=0)
    rises = [index for index in range(since + 1, len(sizes)) if sizes[index] > sizes[index - 1]]
    if len(rises) < 3:
        return None
    first = rises[0] - 1
    scans, sizes, rises = scans[first:], sizes[first:], [index - first for index in rises]
    if not (stage := busiest_stage(scans, sizes)):
        return None
    counts = [scan.batches.get(stage, 0) for scan in scans]
    # It has levelled off once it stands still for longer than it ever did between two rises.
    longest_pause = max(counts[later - 1] - counts[earlier] for earlier, later in pairwise(rises))
    if counts[-1] - counts[rises[-1]] > longest_pause or counts[-1] == counts[1]:
        return None
    # The first rise may have begun part-way between two scans, so the rate is taken after it.
    rate = (sizes[-1] - sizes[1]) // (counts[-1] - counts[1])
    # Only the ends of epochs compare: in between, a list that is emptied each time may be seen at any size.
    epochs = len({size for scan, size in zip(scans, sizes, strict=True) if size and stage in scan.ends})
    return Trend(stage, scans, sizes[-1] - sizes[0], counts[-1] - counts[0], epochs, rate)


def busiest_stage(scans: Sequence[Scan], sizes: Sequence[int]) -> str | None:
    def misfit(stage: str) -> float:
        counts = [scan.batches.get(stage, 0) for scan in scans]
        rate = (sizes[-1] - sizes[0]) / (counts[-1] - counts[0])
        return sum(abs(grown - rate * run) for grown, run in zip(_steps(sizes), _steps(counts), strict=True))

    stages = [stage for stage, count in scans[-1].batches.items() if count > scans[0].batches.get(stage, 0)]
    return min(stages, key=misfit, default=None)


class Rise(NamedTuple):
    first: int  # the position of the scan at which it began
    growth: int
    batches: int

    @property
    def rate(self) -> int:
        return self.growth // self.batches


def steady_rise(scans: Sequence[Scan], sizes: Sequence[int], least_bytes: int, least_batches: int) -> Rise | None:
    """For totals, which are noisy. Each quarter of the time must grow at no less than half of the mean rate."""
    for start in sorted({0, len(scans) // 2, max(len(scans) - 6, 0)}):
        size_at = {scan.count: size for scan, size in zip(scans[start:], sizes[start:], strict=True)}
        if len(counts := list(size_at)) < 4:
            continue
        marks = sorted({counts[round(quarter * (len(counts) - 1) / 4)] for quarter in range(5)})
        rise = Rise(start, size_at[marks[-1]] - size_at[marks[0]], marks[-1] - marks[0])
        is_steady = all(2 * (size_at[b] - size_at[a]) >= rise.rate * (b - a) for a, b in pairwise(marks))
        if is_steady and rise.growth >= least_bytes and rise.batches >= least_batches:
            return rise
    return None


def batches_got_longer(scans: Sequence[Scan]) -> bool:
    elements = [scan.batch_elements for scan in scans]
    return elements == sorted(elements) and elements[-1] > _LONGER * elements[0]


def _steps(values: Sequence[int]) -> list[int]:
    return [later - earlier for earlier, later in pairwise(values)]
