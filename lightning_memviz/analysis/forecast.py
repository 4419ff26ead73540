"""The peak at any batch size: each block of two small runs is extended in a straight line, and replayed.

A line through the two peaks would not do, since the peak moves to another phase as the batch grows.
"""

import operator
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from lightning_memviz import old_pickles
from lightning_memviz.errors import MemvizError
from lightning_memviz.model.blocks import Floats, Ints, Lifetimes, Mask, widen
from lightning_memviz.model.job import Job, TracedBatch, worst_of
from lightning_memviz.model.labels import BUFFERS, GRADIENTS, HOST, OPTIMIZER, OTHER, PARAMETERS, TEMPORARIES, TRAIN
from lightning_memviz.model.position import Shape
from lightning_memviz.model.units import parse_size
from lightning_memviz.model.view import TableView
from lightning_memviz.replay.allocator_history import BLOCK_STEP, LARGEST_SMALL_BLOCK

MAX_BATCH_SIZE = 2**30


class _Peaks(NamedTuple):
    low: int
    likely: int
    high: int


class _Which(NamedTuple):
    """Names the same batch in both runs."""

    rank: int
    stage: str
    number: int


@dataclass
class _Lines:
    """The blocks of one batch of the larger run, with the bytes that each gains per sample."""

    on_host: bool
    event_count: int
    size: Ints
    requested: Ints
    allocated_at: Ints
    freed_at: Ints
    slope: Floats
    least: Floats
    most: Floats
    unmatched: int

    def peaks(self, extra: int) -> _Peaks:
        """The low, likely and high peak with this many samples more."""
        low, likely, high = (self._requests(slope, extra) for slope in (self.least, self.slope, self.most))
        if not self.on_host:
            # A block is a multiple of 512 bytes. A large one can take up to 1 MiB more, depending on its neighbours.
            fixed = self.most == 0
            likely = np.where(fixed, self.size, _rounded(likely))
            high = np.maximum(_rounded(high) + np.where(high > LARGEST_SMALL_BLOCK, LARGEST_SMALL_BLOCK, 0), likely)
        lowest, most_likely, highest = (self._peak_with(size) for size in (low, likely, high))
        return _Peaks(min(lowest, most_likely), most_likely, max(highest, most_likely))

    def _peak_with(self, size: Ints) -> int:
        return int(Lifetimes(size, self.allocated_at, self.freed_at).totals(self.event_count).max())

    def _requests(self, slope: Floats, extra: int) -> Ints:
        return np.maximum(np.rint(self.requested + slope * extra), 0).astype(np.int64)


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
        pairs = [(small[key], large[key]) for key in large if key in small]
        if difference := next(filter(None, starmap(_difference, pairs)), None):
            raise MemvizError(f"the two runs differ in more than the batch size: {difference}")
        self._lines = [_extend(*pair, large_size - small_size) for pair in pairs]
        if not self._lines:
            raise MemvizError("the two runs have no traced batch in common")
        self.device = pairs[0][1].table.device

        self.notes = ["It leaves out fragmentation, and what lies outside torch's allocator, such as the CUDA context."]
        if a.plan or b.plan:
            self.notes.append("It is extended from a plan, which was made on an emulated GPU.")
        if self.device != HOST:
            self.notes.append(
                "The range allows for the rounding of blocks, and for workspaces that stop growing. "
                "With convolutions the peak can lie above it, because cuDNN may choose a larger workspace."
            )
        if unmatched := max(lines.unmatched for lines in self._lines):
            self.notes.append(
                f"The runs' events differ: {unmatched} blocks have no twin. "
                "The range runs from these not growing to their growing in proportion."
            )
        if large.keys() - small.keys() or small.keys() - large.keys():
            self.notes.append("Batches that only one run traced are left out.")

    def peak_bytes(self, batch_size: int) -> int:
        """The likely peak."""
        return max(peaks.likely for peaks in self._peaks(batch_size))

    def peak_range(self, batch_size: int) -> tuple[int, int]:
        """The lowest and highest that the peak is expected to be."""
        peaks = self._peaks(batch_size)
        return max(each.low for each in peaks), max(each.high for each in peaks)

    def largest_batch(self, budget_bytes: int | str) -> int:
        """The largest size for which the top of the range fits; 0 if none does. Takes ``"40GiB"`` too."""
        budget = parse_size(budget_bytes) if isinstance(budget_bytes, str) else budget_bytes
        _, measured = self.batch_sizes

        def is_within(size: int) -> bool:
            return max(peaks.high for peaks in self._peaks(size)) <= budget

        fits, beyond = (measured, 2 * measured) if is_within(measured) else (0, measured)
        while is_within(beyond):
            if beyond > MAX_BATCH_SIZE:
                raise MemvizError("the peak hardly grows with the batch size in these runs: any batch fits")
            fits, beyond = beyond, 2 * beyond
        while beyond - fits > 1:
            middle = (fits + beyond) // 2
            fits, beyond = (middle, beyond) if is_within(middle) else (fits, middle)
        return fits

    def _peaks(self, batch_size: int) -> list[_Peaks]:
        if not 1 <= operator.index(batch_size) <= 4 * MAX_BATCH_SIZE:
            raise MemvizError(f"batch_size must be between 1 and {4 * MAX_BATCH_SIZE:,}, got {batch_size}")
        return [lines.peaks(batch_size - max(self.batch_sizes)) for lines in self._lines]

    def __getstate__(self) -> dict[str, Any]:
        """Only plain values and arrays, so that a pickle names no other class of ours."""
        return {**vars(self), "_lines": [vars(each) for each in self._lines]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        lines = (each if type(each) is dict else old_pickles.forecast_lines(each) for each in state["_lines"])
        vars(self).update(state, _lines=[_Lines(**each) for each in lines])

    def __repr__(self) -> str:
        return f"Forecast(device={self.device!r}, batch_sizes={self.batch_sizes})"


def _whole_batches(job: Job, name: str) -> tuple[int, dict[_Which, TracedBatch]]:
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
                found[_Which(batch.rank, stage, seen[stage])] = batch
    if not found and all(batch.trace.warmup for batch in job.batches):
        raise MemvizError(f"{name} has only warm-up batches of cudnn.benchmark: trace more steps of one shape")
    if not found:
        raise MemvizError(f"{name} does not record a batch size: its batches hold no tensor, or it is a profiler trace")
    return usual.get(TRAIN) or next(iter(usual.values())), found


def _model(batches: dict[_Which, TracedBatch]) -> tuple[str, list[str], Counter[tuple[str, str, int]]]:
    first = min(which.rank for which in batches)
    batch = worst_of(each for each in batches.values() if each.rank == first)
    assert batch
    table = batch.table
    weights = table.blocks.select(table.blocks.category == PARAMETERS).map(widen)
    rows = zip(weights.layer, weights.tensor, weights.requested.tolist(), strict=True)
    parameters = Counter((table.layers[layer], table.tensors[tensor], size) for layer, tensor, size in rows)
    return table.device.partition(":")[0], sorted(table.layers), parameters


def _difference(small: TracedBatch, large: TracedBatch) -> str | None:
    """Each dimension of the batch must be the same in both, or follow the batch size. Older captures know less."""
    for name in ("strategy", "precision", "optimizers"):
        a, b = (getattr(batch.capture.setup, name) for batch in (small, large))
        if a and b and a != b:
            return f"the {name} is {a} in one and {b} in the other"
    first, second = small.trace.position, large.trace.position
    if not (first.shapes and second.shapes):
        return None
    ratio = (second.batch_size or 1) / (first.batch_size or 1)
    # A list with a tensor for each sample is longer in one run, so tensors are paired by what they are called.
    ours, theirs = (_sizes_by_key(position.shapes) for position in (first, second))
    for key in ours.keys() & theirs.keys():
        for shapes, others in ((ours[key], theirs[key]), (theirs[key], ours[key])):
            factor = ratio if shapes is ours[key] else 1 / ratio
            if not all(any(_follows(shape, other, factor) for other in others) for shape in shapes):
                both = f"{first.shapes_text} and {second.shapes_text}"
                return f"their batches are {both}. Pad both runs to the same length"
    return None


def _sizes_by_key(shapes: tuple[Shape, ...]) -> dict[str | None, list[list[int]]]:
    found = defaultdict(list)
    for shape in shapes:
        if not shape.items:
            found[shape.name].append(list(shape.sizes))
    return found


def _follows(shape: list[int], other: list[int], factor: float) -> bool:
    """A graph's batch has one more entry in its list of offsets."""
    changed = [(a, b) for a, b in zip(shape, other, strict=False) if a != b]
    is_scaled = all(round(a * factor) == b or round((a - 1) * factor) == b - 1 for a, b in changed)
    return len(shape) == len(other) and len(changed) <= 1 and is_scaled


def _extend(small: TracedBatch, large: TracedBatch, samples: int) -> _Lines:
    view = TableView(large.table)
    a, b = small.table.blocks.map(widen), view.blocks
    small_sizes, large_sizes = a.requested, b.requested
    twin = np.full(len(large_sizes), -1)
    slope = np.zeros(len(large_sizes))
    groups = _groups(TableView(small.table))
    for key, blocks in _groups(view).items():
        others = groups.get(key, [])
        if len(others) == len(blocks):
            twin[blocks] = others
        else:  # let the group grow as the most that it held at once did
            before = Lifetimes(small_sizes[others], a.allocated_at[others], a.freed_at[others]).peak()
            after = Lifetimes(large_sizes[blocks], b.allocated_at[blocks], b.freed_at[blocks]).peak()
            slope[blocks] = large_sizes[blocks] * max(1 - before / max(after, 1), 0) / samples
    matched: Mask = twin >= 0
    slope[matched] = np.maximum(large_sizes[matched] - small_sizes[twin[matched]], 0) / samples

    fixed = np.isin(b.category, (PARAMETERS, BUFFERS, GRADIENTS, OPTIMIZER))
    unsure = ~matched & ~fixed & (b.category != OTHER)
    proportional = large_sizes / (large.trace.position.batch_size or 1)
    slope = np.where(matched, slope, np.minimum(slope, proportional) * unsure)
    least = np.where(unsure, 0, slope)
    if large.table.device != HOST:
        slope[fixed | (b.category == OTHER)] = 0
        least = np.where(unsure | (b.category == TEMPORARIES), 0, slope)  # a workspace may stop growing
    most, on_host = np.where(unsure, proportional, slope), large.table.device == HOST
    blocks_now = b.size, large_sizes, b.allocated_at, b.freed_at
    return _Lines(on_host, view.event_count, *blocks_now, slope, least, most, int(unsure.sum()))


def _groups(view: TableView) -> dict[tuple[str, int, str, int, bool], list[int]]:
    """Blocks that play the same part, in the order of their allocation."""
    blocks, layers, tensors = view.blocks, view.table.layers, view.table.tensors
    parts = zip(
        [layers[layer] for layer in blocks.layer.tolist()],
        blocks.category.tolist(),
        [tensors[tensor] for tensor in blocks.tensor.tolist()],
        view.phase_at[blocks.allocated_at].tolist(),
        (blocks.allocated_at == 0).tolist(),
        strict=True,
    )
    groups = defaultdict(list)
    for block, part in sorted(enumerate(parts), key=lambda pair: blocks.allocated_at[pair[0]]):
        groups[part].append(block)
    return groups
