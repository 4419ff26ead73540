"""A forecast gives the peak at any batch size.

Each block of two small runs is extended in a straight line, and replayed. A line through the two peaks would not do,
since the peak moves to another phase as the batch grows.
"""

import operator
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_memviz import old_pickles
from lightning_memviz.errors import MemvizError
from lightning_memviz.model.blocks import Floats, Ints, Lifetimes, Mask, widen
from lightning_memviz.model.job import Job, TracedBatch, worst_of
from lightning_memviz.model.labels import BUFFERS, GRADIENTS, HOST, OPTIMIZER, OTHER, PARAMETERS, TEMPORARIES, TRAIN
from lightning_memviz.model.position import Position, Shape
from lightning_memviz.model.units import parse_size
from lightning_memviz.model.view import TableView
from lightning_memviz.replay.allocator_history import BLOCK_STEP, LARGEST_SMALL_BLOCK

MAX_BATCH_SIZE = 2**30  # it ends the search where the peak does not grow


class _Peaks(NamedTuple):
    low: int
    likely: int
    high: int


class _Which(NamedTuple):
    """This key names the same batch in both runs."""

    rank: int
    stage: str
    number: int


@dataclass
class _Lines:
    """The lines are the blocks of one batch of the larger run, with the bytes that each gains per sample."""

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
        """Returns the low, likely and high peak with this many samples more."""
        low = self._requests(self.least, extra)
        likely = self._requests(self.slope, extra)
        high = self._requests(self.most, extra)
        if not self.on_host:
            # A block is a multiple of 512 bytes. A large one can take up to 1 MiB more, depending on its neighbours.
            fixed = self.most == 0
            likely = np.where(fixed, self.size, _rounded(likely))
            slack = np.where(high > LARGEST_SMALL_BLOCK, LARGEST_SMALL_BLOCK, 0)
            high = np.maximum(_rounded(high) + slack, likely)
        most_likely = self._peak_with(likely)
        lowest = min(self._peak_with(low), most_likely)
        highest = max(self._peak_with(high), most_likely)
        return _Peaks(lowest, most_likely, highest)

    def _peak_with(self, size: Ints) -> int:
        return int(Lifetimes(size, self.allocated_at, self.freed_at).totals(self.event_count).max())

    def _requests(self, slope: Floats, extra: int) -> Ints:
        return np.maximum(np.rint(self.requested + slope * extra), 0).astype(np.int64)


def _rounded(size: Ints) -> Ints:
    return -(-size // BLOCK_STEP) * BLOCK_STEP


class Forecast:
    """A forecast gives the peak at any batch size. :func:`lightning_memviz.forecast` makes one.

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
        for pair in pairs:
            if difference := _difference(*pair):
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
        if large.keys() != small.keys():
            self.notes.append("Batches that only one run traced are left out.")

    def peak_bytes(self, batch_size: int) -> int:
        """Returns the likely peak."""
        return max(peaks.likely for peaks in self._peaks(batch_size))

    def peak_range(self, batch_size: int) -> tuple[int, int]:
        """Returns the lowest and the highest that the peak is expected to be."""
        peaks = self._peaks(batch_size)
        return max(each.low for each in peaks), max(each.high for each in peaks)

    def largest_batch(self, budget_bytes: int | str) -> int:
        """Returns the largest size for which the top of the range fits, or 0 if none does.

        The budget is in bytes, or a size such as ``"40GiB"``.
        """
        if isinstance(budget_bytes, str):
            budget_bytes = parse_size(budget_bytes)
        _, measured = self.batch_sizes

        def is_within(size: int) -> bool:
            return max(peaks.high for peaks in self._peaks(size)) <= budget_bytes

        fits = 0
        beyond = measured
        if is_within(measured):
            fits = measured
            beyond = 2 * measured
        while is_within(beyond):
            if beyond > MAX_BATCH_SIZE:
                raise MemvizError("the peak hardly grows with the batch size in these runs: any batch fits")
            fits = beyond
            beyond *= 2
        while beyond - fits > 1:
            middle = (fits + beyond) // 2
            if is_within(middle):
                fits = middle
            else:
                beyond = middle
        return fits

    def _peaks(self, batch_size: int) -> list[_Peaks]:
        if not 1 <= operator.index(batch_size) <= 4 * MAX_BATCH_SIZE:
            raise MemvizError(f"batch_size must be between 1 and {4 * MAX_BATCH_SIZE:,}, got {batch_size}")
        return [lines.peaks(batch_size - max(self.batch_sizes)) for lines in self._lines]

    def __getstate__(self) -> dict[str, Any]:
        """Returns only plain values and arrays, so that a pickle names no other class of ours."""
        return {**vars(self), "_lines": [vars(each) for each in self._lines]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        lines = []
        for fields in state["_lines"]:
            if type(fields) is not dict:
                fields = old_pickles.forecast_lines(fields)
            lines.append(_Lines(**fields))
        vars(self).update(state, _lines=lines)

    def __repr__(self) -> str:
        return f"Forecast(device={self.device!r}, batch_sizes={self.batch_sizes})"


def _whole_batches(job: Job, name: str) -> tuple[int, dict[_Which, TracedBatch]]:
    """Returns the run's batch size, and its batches by rank, stage and order.

    An epoch's short last batch is left out.
    """
    job.measured_worst(name)
    found = {}
    usual: dict[str, int] = {}
    for worst in job.worst_by_rank:
        seen: Counter[str] = Counter()
        for batch in job.peers_of(worst):
            stage = batch.trace.position.stage
            size = batch.trace.position.batch_size
            seen[stage] += 1
            if not size:
                continue
            usual.setdefault(stage, size)
            if size == usual[stage]:
                found[_Which(batch.rank, stage, seen[stage])] = batch
    if not found and all(batch.trace.warmup for batch in job.batches):
        raise MemvizError(f"{name} has only warm-up batches of cudnn.benchmark: trace more steps of one shape")
    if not found:
        raise MemvizError(f"{name} does not record a batch size: its batches hold no tensor, or it is a profiler trace")
    size_of_first_stage = next(iter(usual.values()))
    return usual.get(TRAIN, size_of_first_stage), found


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
    """Says what differs besides the batch size, if anything does. Older captures know less."""
    for name in ("strategy", "precision", "optimizers"):
        a = getattr(small.capture.setup, name)
        b = getattr(large.capture.setup, name)
        if a and b and a != b:
            return f"the {name} is {a} in one and {b} in the other"
    first = small.trace.position
    second = large.trace.position
    if not _shapes_follow(first, second):
        return f"their batches are {first.shapes_text} and {second.shapes_text}. Pad both runs to the same length"
    return None


def _shapes_follow(first: Position, second: Position) -> bool:
    """Tells whether each dimension of the batch is the same in both, or follows the batch size."""
    ratio = (second.batch_size or 1) / (first.batch_size or 1)
    # A list with a tensor for each sample is longer in one run, so tensors are paired by what they are called.
    ours = _sizes_by_key(first.shapes)
    theirs = _sizes_by_key(second.shapes)
    for key in ours.keys() & theirs.keys():
        if not _each_follows_one(ours[key], theirs[key], ratio):
            return False
        if not _each_follows_one(theirs[key], ours[key], 1 / ratio):
            return False
    return True


def _each_follows_one(shapes: list[list[int]], others: list[list[int]], factor: float) -> bool:
    return all(any(_follows(shape, other, factor) for other in others) for shape in shapes)


def _sizes_by_key(shapes: tuple[Shape, ...]) -> dict[str | None, list[list[int]]]:
    found = defaultdict(list)
    for shape in shapes:
        if not shape.items:
            found[shape.name].append(list(shape.sizes))
    return found


def _follows(shape: list[int], other: list[int], factor: float) -> bool:
    """Tells whether the shapes are equal, but for at most one dimension that is scaled by the factor."""
    if len(shape) != len(other):
        return False
    changed = [(a, b) for a, b in zip(shape, other, strict=True) if a != b]
    if not changed:
        return True
    if len(changed) > 1:
        return False
    a, b = changed[0]
    is_list_of_offsets = round((a - 1) * factor) == b - 1  # in a batch of graphs, that has one more entry
    return round(a * factor) == b or is_list_of_offsets


def _extend(small: TracedBatch, large: TracedBatch, samples: int) -> _Lines:
    view = TableView(large.table)
    blocks = view.blocks
    requested = blocks.requested
    on_host = large.table.device == HOST
    slope, matched = _measured_slopes(TableView(small.table), view, samples)

    fixed = np.isin(blocks.category, (PARAMETERS, BUFFERS, GRADIENTS, OPTIMIZER))
    unsure = ~matched & ~fixed & (blocks.category != OTHER)
    proportional = requested / (large.trace.position.batch_size or 1)
    slope = np.where(matched, slope, np.minimum(slope, proportional) * unsure)
    may_not_grow = unsure
    if not on_host:
        slope[fixed | (blocks.category == OTHER)] = 0
        may_not_grow = unsure | (blocks.category == TEMPORARIES)  # a workspace may stop growing
    return _Lines(
        on_host=on_host,
        event_count=view.event_count,
        size=blocks.size,
        requested=requested,
        allocated_at=blocks.allocated_at,
        freed_at=blocks.freed_at,
        slope=slope,
        least=np.where(may_not_grow, 0, slope),
        most=np.where(unsure, proportional, slope),
        unmatched=int(unsure.sum()),
    )


def _measured_slopes(small: TableView, large: TableView, samples: int) -> tuple[Floats, Mask]:
    """Returns the bytes that each block of the large run gained per sample, and whether it has a twin."""
    a = small.blocks
    b = large.blocks
    small_sizes = a.requested
    large_sizes = b.requested
    twin = np.full(len(large_sizes), -1)
    slope = np.zeros(len(large_sizes))
    small_groups = _groups(small)
    for key, blocks in _groups(large).items():
        others = small_groups.get(key, [])
        if len(others) == len(blocks):
            twin[blocks] = others
        else:  # let the group grow as the most that it held at once did
            before = Lifetimes(small_sizes[others], a.allocated_at[others], a.freed_at[others]).peak()
            after = Lifetimes(large_sizes[blocks], b.allocated_at[blocks], b.freed_at[blocks]).peak()
            new_share = max(1 - before / max(after, 1), 0)
            slope[blocks] = large_sizes[blocks] * new_share / samples
    matched: Mask = twin >= 0
    slope[matched] = np.maximum(large_sizes[matched] - small_sizes[twin[matched]], 0) / samples
    return slope, matched


def _groups(view: TableView) -> dict[tuple[str, int, str, int, bool], list[int]]:
    """Groups the blocks that play the same part. Each group is in the order of allocation."""
    blocks = view.blocks
    layers = view.table.layers
    tensors = view.table.tensors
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
