"""Tells leaks from lists that fill and empty, given a series of scans."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from lightning_memviz.findings.leaks.clearing import Clearing
from lightning_memviz.findings.leaks.holders import Holdings
from lightning_memviz.model.run import Finding
from lightning_memviz.model.units import MIB, format_size

MIN_LEAK_BYTES = MIB
MIN_HOST_BYTES = 32 * MIB
MIN_BATCHES = 72  # of steady growth, within one epoch
MIN_EPOCHS = 3
MIN_BATCHES_IF_TRIMMED = 1000
MIN_HOST_BATCHES = 36
MAX_LEAKS = 5
_MAX_SCANS = 48
_MAX_PATHS = 256


class Observation(NamedTuple):
    batches: dict[str, int]  # finished so far, by stage
    ends: set[str]  # the stages of which an epoch ended here
    holdings: Holdings
    host_bytes: int


class _Trend(NamedTuple):
    stage: str
    growth: int
    batches: int
    epochs: int
    rate: int


class Growth:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._scans: list[Observation] = []
        self._shrunk: set[str] = set()

    def end_epoch(self, stage: str) -> None:
        """The last scan was taken where an epoch of this stage ended."""
        self._scans[-1].ends.add(stage)

    def add(self, scan: Observation) -> None:
        paths = scan.holdings.by_path
        if self._scans and not scan.holdings.unfinished and len(self._shrunk) < _MAX_PATHS:
            before = self._scans[-1].holdings.by_path
            self._shrunk.update(p for p in before if before[p].size > 2 * (paths[p].size if p in paths else 0))
        if len(paths) > _MAX_PATHS:
            largest = sorted(paths, key=lambda path: -paths[path].size)[:_MAX_PATHS]
            scan = scan._replace(holdings=scan.holdings._replace(by_path={p: paths[p] for p in largest}))
        self._scans.append(scan)
        if len(self._scans) > _MAX_SCANS:
            del self._scans[1 : _MAX_SCANS // 2 : 2]

    def has_suspect(self) -> bool:
        """Whether something that nothing seems to empty rose between the last two scans."""
        if len(self._scans) < 2:
            return False
        before, now = (scan.holdings.by_path for scan in self._scans[-2:])
        return any(
            held.size >= MIN_LEAK_BYTES + (before[path].size if path in before else 0)
            for path, held in now.items()
            if held.clearing is Clearing.NEVER and path not in self._shrunk
        )

    def findings(self, host_peak: int) -> list[Finding]:
        """The verdict as of the last scan. A leak that was emptied or has levelled off is no longer in it.

        Args:
            host_peak: The largest traced peak on the host, which sets how much the C allocator's slack can vary.
        """
        if not self._scans:
            return []
        leaks = sorted(self._leaks(), key=lambda leak: -(leak.bytes or 0))
        # Name the key that grows, not also the dict around it.
        leaks = [leak for leak in leaks if not any(each.location.startswith(f"{leak.location}[") for each in leaks)]
        return [*leaks[:MAX_LEAKS], *self._host_growth(host_peak)]

    def _leaks(self) -> Iterator[Finding]:
        for path, now in self._scans[-1].holdings.by_path.items():
            if now.size < MIN_LEAK_BYTES:
                continue
            scans = [each for each in self._scans if not path.startswith(tuple(each.holdings.unfinished))]
            sizes = [held.size if (held := each.holdings.by_path.get(path)) else 0 for each in scans]
            since = max((index for index in range(1, len(sizes)) if sizes[index] < sizes[index - 1]), default=0)
            trend = _trend(scans[since:], sizes[since:])
            if trend is None or trend.growth < MIN_LEAK_BYTES:
                continue
            if not _is_long_enough(trend, now.clearing, path in self._shrunk):
                continue
            if now.graph * 2 > now.size:
                advice = (
                    f"{format_size(now.graph)} of that is autograd graphs that its tensors keep alive: "
                    "call .detach() on them before storing."
                )
            else:
                advice = "Clear it each epoch (for a metric, call reset()), or keep only what you need."
            message = (
                f"{path} grows by {format_size(trend.rate)} a batch in stage {trend.stage}, "
                f"and holds {format_size(now.size)}. {advice}"
            )
            yield Finding("leak", self._rank, path, trend.rate, message)

    def _host_growth(self, host_peak: int) -> Iterator[Finding]:
        """The first scans are left out: libraries load and caches fill in the first batches."""
        scans = [each for each in self._scans if sum(each.batches.values()) >= 10]
        tensors = [each.holdings.host_tensor_bytes for each in scans]
        # Freed tensors' pages often stay with the process, so the most that tensors ever held is taken off.
        sizes = [each.host_bytes - max(tensors[: index + 1]) for index, each in enumerate(scans)]
        floor = max(MIN_HOST_BYTES, host_peak // 2, 2 * (max(tensors, default=0) - min(tensors, default=0)))
        counts = [sum(each.batches.values()) for each in scans]
        for start in (0, len(scans) // 2):
            growth, batches = (sizes[-1] - sizes[start], counts[-1] - counts[start]) if scans else (0, 0)
            if growth >= floor and batches >= MIN_HOST_BATCHES and _is_steady(counts[start:], sizes[start:], 0.5):
                message = (
                    f"Host memory grew by {format_size(growth)} in {batches} batches ({format_size(growth // batches)} "
                    "a batch), and no tensor that can be reached explains it. Look for figures that are never closed, "
                    "byte arrays or NumPy arrays that pile up, and caches in DataLoader workers."
                )
                yield Finding("host_growth", self._rank, "", growth // batches, message)
                return


def _is_long_enough(trend: _Trend, clearing: Clearing, has_shrunk: bool) -> bool:
    if clearing is Clearing.SOMETIMES:
        return trend.batches >= MIN_BATCHES_IF_TRIMMED and (trend.epochs >= MIN_EPOCHS or not has_shrunk)
    if clearing is Clearing.EACH_EPOCH or has_shrunk:
        return trend.epochs >= MIN_EPOCHS
    return trend.epochs >= MIN_EPOCHS or trend.batches >= MIN_BATCHES


def _trend(scans: Sequence[Observation], sizes: Sequence[int]) -> _Trend | None:
    """Of sizes that never fall: the stage whose batches best explain their rise, if it is steady and goes on."""
    rises = [index for index in range(1, len(sizes)) if sizes[index] > sizes[index - 1]]
    if len(rises) < 3:
        return None
    first = rises[0] - 1
    scans, sizes = scans[first:], sizes[first:]

    def counts_of(stage: str) -> list[int]:
        return [scan.batches.get(stage, 0) for scan in scans]

    def misfit(stage: str) -> float:
        counts = counts_of(stage)
        rate = (sizes[-1] - sizes[0]) / (counts[-1] - counts[0])
        return sum(abs(grown - rate * run) for grown, run in zip(_steps(sizes), _steps(counts), strict=True))

    stages = [stage for stage, count in scans[-1].batches.items() if count > scans[0].batches.get(stage, 0)]
    if not stages:
        return None
    stage = min(stages, key=misfit)
    counts = counts_of(stage)
    # It has levelled off once it stands still for longer than it ever did between two rises.
    grew = [index for index in range(1, len(sizes)) if sizes[index] > sizes[index - 1]]
    longest_pause = max(counts[later - 1] - counts[earlier] for earlier, later in pairwise(grew))
    if counts[-1] - counts[grew[-1]] > longest_pause or counts[-1] == counts[1]:
        return None
    # The first rise may have begun part-way between two scans, so the rate is taken after it.
    rate = (sizes[-1] - sizes[1]) // (counts[-1] - counts[1])
    # Only the ends of epochs compare: in between, a list that is emptied each time may be seen at any size.
    epochs = len({size for scan, size in zip(scans, sizes, strict=True) if size and stage in scan.ends})
    return _Trend(stage, sizes[-1] - sizes[0], counts[-1] - counts[0], epochs, rate)


def _is_steady(counts: Sequence[int], sizes: Sequence[int], share: float) -> bool:
    """Whether each quarter of the scans grows at no less than that share of the mean rate."""
    size_at = dict(zip(counts, sizes, strict=True))
    distinct = list(size_at)
    if len(distinct) < 4:
        return False
    marks = sorted({distinct[round(quarter * (len(distinct) - 1) / 4)] for quarter in range(5)})
    first, *_, last = marks
    rate = (size_at[last] - size_at[first]) / (last - first)
    return all(
        size_at[later] - size_at[earlier] >= share * rate * (later - earlier) for earlier, later in pairwise(marks)
    )


def _steps(values: Sequence[int]) -> list[int]:
    return [later - earlier for earlier, later in pairwise(values)]
