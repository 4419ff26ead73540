"""A draft is one device's block table while the passes of the replay work on it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from lightning_memviz.model.blocks import Blocks, Column, Columns, Ints, Mask
from lightning_memviz.model.events import DeviceEvents, Recording, StorageSlice
from lightning_memviz.model.origins import Origin
from lightning_memviz.replay.phases import PhaseTimeline

NO_UNIT = -1
_FLAGS = ("from_scan", "is_result", "overwritten")  # the columns of booleans


@dataclass(eq=False)
class DraftBlocks(Blocks):
    """Draft blocks have the table's columns, and what only the replay needs to know of each block."""

    address: Column
    from_scan: Column  # no event allocated it: a scan found it, or it is older than the batch
    is_result: Column  # the step's result holds it
    overwritten: Column  # its free was not recorded, and its address was used again

    @classmethod
    def of(cls, **columns: Column | list[int]) -> "DraftBlocks":
        """Returns blocks with these columns. A column that is not given is all zero."""
        zeros = np.zeros(len(columns["size"]))
        arrays: dict[str, Column] = {}
        for name in cls.__dataclass_fields__:
            values = columns.get(name, zeros)
            if name in _FLAGS:
                arrays[name] = np.array(values, dtype=bool)
            else:
                arrays[name] = np.array(values, dtype=np.int64)
        return cls(**arrays)


@dataclass(eq=False)
class Running(Columns):
    """These columns tell what was running at each event. One more entry stands for the time after the batch."""

    phase: Column
    layer: Column
    activity: Column
    unit: Column  # the FSDP unit that is being served, as a layer; or NO_UNIT


@dataclass
class Draft:
    recording: Recording
    timeline: PhaseTimeline
    device: str
    times: Ints  # of each event
    blocks: DraftBlocks
    names: dict[int, list[StorageSlice]]  # what the scans call a block, by its position
    totals: Ints | None  # the allocator's own count after each event, where our blocks may not add up to it
    reserved: Ints | None
    failed_at: int | None
    layers: dict[str, int] = field(default_factory=lambda: {"": 0})  # each name's position in the table
    origins: dict[int, Origin] = field(default_factory=dict)  # by the block's position
    roles: dict[int, Origin] = field(default_factory=dict)  # what a strategy knows of its own blocks
    variables: dict[int, str] = field(default_factory=dict)  # of the user's loop, by the block that each holds last

    @property
    def recorded(self) -> DeviceEvents:
        return self.recording.devices.get(self.device) or DeviceEvents()

    @property
    def is_measured(self) -> bool:
        return self.device in self.recording.devices

    @property
    def is_exact(self) -> bool:
        """Tells whether every block is known, so that a scan only gives it a name."""
        return self.recorded.initial is not None

    @property
    def event_count(self) -> int:
        return len(self.times)

    @cached_property
    def running(self) -> Running:
        return self._by_segment.select(np.append(self._segments_at(self.times), 0))

    def layers_at(self, times: list[int]) -> Ints:
        layers: Ints = self._by_segment.layer[self._segments_at(np.array(times, dtype=np.int64))]
        return layers

    def layer_index(self, name: str) -> int:
        return self.layers.setdefault(name, len(self.layers))

    def peak_event(self) -> int:
        return int(self.blocks.totals(self.event_count).argmax())

    def outlives_batch(self) -> Mask:
        outlives: Mask = self.blocks.freed_at == self.event_count
        return outlives

    def left_behind(self) -> Mask:
        """Returns the blocks that outlive a complete batch, although its result does not hold them."""
        return self.outlives_batch() & ~self.blocks.is_result & self.recording.complete

    def unnamed(self) -> Mask:
        unnamed = np.ones(len(self.blocks.size), dtype=bool)
        unnamed[list(self.names)] = False
        return unnamed

    def name(self, block: int, category: int, tensor: str) -> None:
        """Names a block that no scan can see."""
        size = int(self.blocks.size[block] - self.blocks.rounding[block])
        self.names[block] = [StorageSlice("", category, tensor, size)]

    @cached_property
    def _by_segment(self) -> Running:
        segments = self.timeline.segments
        return Running(
            phase=np.array([segment.phase for segment in segments]),
            layer=np.array([self.layer_index(segment.context.layer) for segment in segments]),
            activity=np.array([segment.context.activity for segment in segments]),
            unit=np.array([self._unit_index(segment.context.unit) for segment in segments]),
        )

    @cached_property
    def _segment_starts(self) -> Ints:
        return np.array([segment.start for segment in self.timeline.segments], dtype=np.int64)

    def _segments_at(self, times: Ints) -> Ints:
        return np.maximum(np.searchsorted(self._segment_starts, times, side="right") - 1, 0)

    def _unit_index(self, unit: str | None) -> int:
        if unit is None:
            return NO_UNIT
        return self.layer_index(unit)


class ExtraPasses(Protocol):
    """A distributed strategy adds these passes to the replay."""

    def repair(self, draft: Draft) -> None: ...

    def classify(self, draft: Draft) -> None: ...
