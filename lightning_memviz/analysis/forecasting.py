"""The peak at any batch size: each block of two small runs is extended in a straight line, and replayed.

A line through the two peaks would not do, since the peak moves to another phase as the batch grows.
"""

import operator
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from lightning_memviz.allocator_history import BLOCK_STEP, LARGEST_SMALL_BLOCK
from lightning_memviz.analysis.book import Book, Floats, Ints, Mask, levels, peak_of
from lightning_memviz.analysis.job import Batch, Job, worst_of
from lightning_memviz.errors import MemvizError
from lightning_memviz.records import BUFFERS, GRADIENTS, HOST, OPTIMIZER, OTHER, PARAMETERS, TEMPORARIES, TRAIN
from lightning_memviz.units import parse_size

MAX_BATCH_SIZE = 2**30


@dataclass
class _Lines:
    """The blocks of one batch of the larger run, with the bytes that each gains per sample."""

    book: Book
    slope: Floats
    least: Floats
    most: Floats
    unmatched: int

    def peaks(self, extra: int) -> tuple[int, int, int]:
        """The low, likely and high peak with this many samples more."""
        low, likely, high = (self._requests(slope, extra) for slope in (self.least, self.slope, self.most))
        if self.book.ledger.device != HOST:
            # A block is a multiple of 512 bytes. A large one can take up to 1 MiB more, depending on its neighbours.
            fixed = self.most == 0
            likely = np.where(fixed, self.book.size, _rounded(likely))
            high = np.maximum(_rounded(high) + np.where(high > LARGEST_SMALL_BLOCK, LARGEST_SMALL_BLOCK, 0), likely)
        peaks = [
            int(levels(size, self.book.born, self.book.died, self.book.moments).max()) for size in (low, likely, high)
        ]
        return min(peaks), peaks[1], max(peaks)

    def _requests(self, slope: Floats, extra: int) -> Ints:
        return np.maximum(np.rint(self.book.requested + slope * extra), 0).astype(np.int64)


def _rounded(size: Ints) -> Ints:
    return -(-size // BLOCK_STEP) * BLOCK_STEP


class Forecast:
    """Made by :func:`lightning_memviz.forecast`.

    Attributes:
        batch_sizes: Those of the two runs, the smaller first.
        device: The device that it is about.
        notes: What it leaves out, and what makes it uncertain.
    """

    def __init__(self, a: Job, b: Job) -> None:
        runs = [_whole_batches(a, "the first run"), _whole_batches(b, "the second run")]
        (small_size, small), (large_size, large) = sorted(runs, key=lambda run: run[0])
        if a.world_size != b.world_size or _model(small) != _model(large):
            raise MemvizError("the two runs are of different models or set-ups: only the batch size may differ")
        if small_size == large_size:
            raise MemvizError(f"both runs have batch size {small_size}: a forecast needs two different sizes")
        self.batch_sizes = (small_size, large_size)
        self._lines = [_extend(small[key], large[key], large_size - small_size) for key in large if key in small]
        if not self._lines:
            raise MemvizError("the two runs have no traced batch in common")
        self.device = self._lines[0].book.ledger.device

        self.notes = ["It leaves out fragmentation, and what lies outside torch's allocator, such as the CUDA context."]
        if self.device != HOST:
            self.notes.append("The range allows for the rounding of blocks, and for workspaces that stop growing.")
        if unmatched := max(lines.unmatched for lines in self._lines):
            self.notes.append(
                f"The runs' events differ: {unmatched} blocks have no twin. "
                "The range runs from these not growing to their growing in proportion."
            )
        if large.keys() - small.keys() or small.keys() - large.keys():
            self.notes.append("Batches that only one run traced are left out.")

    def peak_bytes(self, batch_size: int) -> int:
        """The likely peak."""
        return max(peaks[1] for peaks in self._peaks(batch_size))

    def peak_range(self, batch_size: int) -> tuple[int, int]:
        """The lowest and highest that the peak is expected to be."""
        peaks = self._peaks(batch_size)
        return max(each[0] for each in peaks), max(each[2] for each in peaks)

    def largest_batch(self, budget_bytes: int | str) -> int:
        """The largest size for which the top of the range fits; 0 if none does. Takes ``"40GiB"`` too."""
        budget = parse_size(budget_bytes) if isinstance(budget_bytes, str) else budget_bytes
        fits = self.batch_sizes[1] if self.peak_range(self.batch_sizes[1])[1] <= budget else 0
        beyond = 2 * self.batch_sizes[1] if fits else self.batch_sizes[1]
        while self.peak_range(beyond)[1] <= budget:
            if beyond > MAX_BATCH_SIZE:
                raise MemvizError("the peak hardly grows with the batch size in these runs: any batch fits")
            fits, beyond = beyond, 2 * beyond
        while beyond - fits > 1:
            middle = (fits + beyond) // 2
            fits, beyond = (middle, beyond) if self.peak_range(middle)[1] <= budget else (fits, middle)
        return fits

    def _peaks(self, batch_size: int) -> list[tuple[int, int, int]]:
        if not 1 <= operator.index(batch_size) <= 4 * MAX_BATCH_SIZE:
            raise MemvizError(f"batch_size must be between 1 and {4 * MAX_BATCH_SIZE:,}, got {batch_size}")
        return [lines.peaks(batch_size - self.batch_sizes[1]) for lines in self._lines]

    def __repr__(self) -> str:
        return f"Forecast(device={self.device!r}, batch_sizes={self.batch_sizes})"


def _whole_batches(job: Job, name: str) -> tuple[int, dict[tuple[int, str, int], Batch]]:
    """The run's batch size, and its batches by rank, stage and order. An epoch's short last batch is left out."""
    job.measured_worst(name)
    found = {}
    usual: dict[str, int] = {}
    for worst in job.worst_by_rank:
        seen: Counter[str] = Counter()
        for batch in job.peers_of(worst):
            stage, size = batch.trace.position.stage, batch.trace.position.batch_size
            seen[stage] += 1
            if size and usual.setdefault(stage, size) == size:
                found[batch.rank, stage, seen[stage]] = batch
    if not found and all(batch.trace.warmup for batch in job.batches):
        raise MemvizError(f"{name} has only warm-up batches of cudnn.benchmark: trace more steps of one shape")
    if not found:
        raise MemvizError(f"{name} does not record a batch size: its batches hold no tensor, or it is a profiler trace")
    return usual.get(TRAIN) or next(iter(usual.values())), found


def _model(batches: dict[tuple[int, str, int], Batch]) -> tuple[str, list[str], Counter[tuple[str, str, int]]]:
    first = min(rank for rank, _, _ in batches)
    batch = worst_of(each for each in batches.values() if each.rank == first)
    assert batch
    ledger = batch.ledger
    sizes = Book(ledger).requested.tolist()
    parameters = Counter(
        (ledger.layers[layer], ledger.tensors[tensor], size)
        for layer, tensor, size, category in zip(ledger.layer, ledger.tensor, sizes, ledger.category, strict=True)
        if category == PARAMETERS
    )
    return ledger.device.partition(":")[0], sorted(ledger.layers), parameters


def _extend(small: Batch, large: Batch, samples: int) -> _Lines:
    a, b = Book(small.ledger), Book(large.ledger)
    twin = np.full(len(b.requested), -1)
    slope = np.zeros(len(b.requested))
    groups = _groups(a)
    for key, blocks in _groups(b).items():
        others = groups.get(key, [])
        if len(others) == len(blocks):
            twin[blocks] = others
        else:  # let the group grow as the most that it held at once did
            before = peak_of(a.requested[others], a.born[others], a.died[others])
            after = peak_of(b.requested[blocks], b.born[blocks], b.died[blocks])
            slope[blocks] = b.requested[blocks] * max(1 - before / max(after, 1), 0) / samples
    matched: Mask = twin >= 0
    slope[matched] = np.maximum(b.requested[matched] - a.requested[twin[matched]], 0) / samples

    fixed = np.isin(b.category, (PARAMETERS, BUFFERS, GRADIENTS, OPTIMIZER))
    unsure = ~matched & ~fixed & (b.category != OTHER)
    proportional = b.requested / (large.trace.position.batch_size or 1)
    slope = np.where(matched, slope, np.minimum(slope, proportional) * unsure)
    least = np.where(unsure, 0, slope)
    if large.ledger.device != HOST:
        slope[fixed | (b.category == OTHER)] = 0
        least = np.where(unsure | (b.category == TEMPORARIES), 0, slope)  # a workspace may stop growing
    return _Lines(b, slope, least, np.where(unsure, proportional, slope), int(unsure.sum()))


def _groups(book: Book) -> dict[tuple[str, int, str, int, bool], list[int]]:
    """Blocks that play the same part, in order of birth."""
    ledger = book.ledger
    phases = book.phase_at[book.born].tolist()
    groups = defaultdict(list)
    for block in np.argsort(book.born, kind="stable").tolist():
        layer, tensor = ledger.layers[ledger.layer[block]], ledger.tensors[ledger.tensor[block]]
        groups[layer, ledger.category[block], tensor, phases[block], ledger.born[block] == 0].append(block)
    return groups
