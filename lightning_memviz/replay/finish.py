"""The last pass gives the blocks their names from the scans, and packs the table."""

from itertools import chain

import numpy as np

from lightning_memviz.model.blocks import (
    Blocks,
    BlockTable,
    Description,
    Descriptions,
    Ints,
    PhaseSegments,
    ReservedSteps,
    as_ints,
    narrow,
)
from lightning_memviz.model.events import StorageSlice
from lightning_memviz.model.labels import INPUTS, OTHER
from lightning_memviz.model.origins import Layout, Line, Origin
from lightning_memviz.model.quoting import quote_line
from lightning_memviz.replay.draft import Draft

_MAX_CODE_LENGTH = 200  # in characters. Each table stores the text of its lines.
_Fields = tuple[str, Layout | None, Line | None, str, str]  # of an `Origin`, which is slower to make


def finish(draft: Draft) -> BlockTable:
    tensors = {"": 0}
    origins: dict[_Fields, int] = {Origin(): 0}
    blocks = _with_names(draft, tensors, origins)
    descriptions, texts = _descriptions(list(origins))
    if draft.totals is not None:
        blocks = blocks.followed_by(_unexplained(draft.totals - blocks.totals(draft.event_count)))

    events = np.arange(draft.event_count)
    running = draft.running.select(events)
    changes = _changes(running.phase, running.layer)
    reserved = ReservedSteps()
    if draft.reserved is not None:
        reserved = ReservedSteps(events, draft.reserved).select(_changes(draft.reserved))
    microseconds = (draft.times - draft.recording.start) // 1000
    return BlockTable(
        device=draft.device,
        measured=draft.is_measured,
        layers=list(draft.layers),
        tensors=list(tensors),
        blocks=blocks.select(blocks.size > 0).map(narrow),
        time_us=narrow(np.maximum.accumulate(microseconds - events) + events),  # strictly rising
        phases=PhaseSegments(events, running.phase, running.layer).select(changes).map(narrow),
        reserved=reserved.map(narrow),
        peak_reserved=draft.recorded.peak_reserved,
        outside=draft.recording.outside.get(draft.device),
        failed_at=draft.failed_at,
        descriptions=descriptions,
        texts=texts,
    )


def _with_names(draft: Draft, tensors: dict[str, int], origins: dict[_Fields, int]) -> Blocks:
    """A named block becomes one block for each slice of its storage."""
    whole = Blocks(**{name: getattr(draft.blocks, name) for name in Blocks.__dataclass_fields__})
    whole.description[list(draft.origins)] = [origins.setdefault(each, len(origins)) for each in draft.origins.values()]
    names = _true_names(draft)
    slices = list(chain.from_iterable(names.values()))
    positions = np.array(list(names), dtype=np.int64)
    counts = np.array(list(map(len, names.values())), dtype=np.int64)

    layers = draft.layers
    named = whole.select(np.repeat(positions, counts))
    named.size = as_ints([each.size for each in slices])
    named.layer = as_ints([layers.setdefault(each.layer, len(layers)) for each in slices])
    named.category = as_ints([each.category for each in slices])
    named.tensor = as_ints([tensors.setdefault(each.tensor, len(tensors)) for each in slices])
    named.unsharded_size = as_ints([each.unsharded_size for each in slices])
    slice_origins = _origins_of_slices(names, draft.origins)
    named.description = as_ints([origins.setdefault(each, len(origins)) for each in slice_origins])

    # The last slice of a storage takes what the block has beyond it.
    last = np.cumsum(counts) - 1
    storage_sizes = np.diff(np.cumsum(named.size)[last], prepend=0)
    named.size[last] += whole.size[positions] - storage_sizes
    named.rounding = np.zeros_like(named.size)
    named.rounding[last] = np.minimum(whole.rounding[positions], named.size[last])

    unnamed = np.ones(len(whole.size), dtype=bool)
    unnamed[positions] = False
    return named.followed_by(whole.select(unnamed))


def _true_names(draft: Draft) -> dict[int, list[StorageSlice]]:
    """Leaves out the false inputs. What one layer made and another is called with is no input of the batch."""
    made_by_layer = ((draft.blocks.layer != 0) & ~draft.blocks.from_scan).tolist()
    return {at: slices for at, slices in draft.names.items() if slices[0].category != INPUTS or not made_by_layer[at]}


def _origins_of_slices(names: dict[int, list[StorageSlice]], known: dict[int, Origin]) -> list[_Fields]:
    found: list[_Fields] = []
    for block, slices in names.items():
        for each in slices:
            if block in known:
                found.append(_of_slice(known[block], each))
            else:
                found.append(("", each.layout, None, "", ""))
    return found


def _of_slice(origin: Origin, named: StorageSlice) -> _Fields:
    layout = named.layout  # a scan has seen the tensor itself, so its shape comes first
    if not layout and origin.layout and origin.layout.size == named.size:
        layout = origin.layout
    return origin.op, layout, origin.line, origin.needed, origin.holder


def _descriptions(origins: list[_Fields]) -> tuple[Descriptions, list[str]]:
    texts = {"": 0}
    rows = []
    for origin in origins:
        rows.append([texts.setdefault(text, len(texts)) for text in _as_text(origin)])
    columns = dict(zip(Description._fields, np.array(rows).T, strict=True))
    return Descriptions(**columns).map(narrow), list(texts)


def _as_text(origin: _Fields) -> Description:
    op, layout, line, needed, holder = origin
    shape = dtype = source = code = ""
    if layout:
        shape = str(list(layout.shape))
        dtype = layout.dtype
    if line:
        file, number = line
        source = f"{file}:{number}"
        code = quote_line(file, number)[:_MAX_CODE_LENGTH]
    return Description(op, shape, dtype, source, code, needed, holder)


def _unexplained(excess: Ints) -> Blocks:
    """Returns blocks for what the allocator counts beyond ours. A new one begins each time that this changes."""
    excess = np.maximum(excess, 0)
    starts = _changes(excess)
    zeros = np.zeros_like(starts)
    return Blocks(
        size=excess[starts],
        allocated_at=starts,
        freed_at=np.append(starts[1:], len(excess)),
        layer=zeros,
        category=zeros + OTHER,
        tensor=zeros,
        unsharded_size=zeros,
        rounding=zeros,
        description=zeros,
    )


def _changes(*series: Ints) -> Ints:
    """Returns the first position, and each at which any of the series changes."""
    return np.flatnonzero(np.diff(series, prepend=-1).any(axis=0))
