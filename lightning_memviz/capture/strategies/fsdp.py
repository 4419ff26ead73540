"""Both FSDPs have units, whose parameters are gathered together. This file has what they share."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np
from typing_extensions import override

from lightning_memviz.capture.layouts import layout
from lightning_memviz.capture.scan.result import ScanResult
from lightning_memviz.capture.strategies.base import Strategy
from lightning_memviz.capture.torch_private.fsdp import FlatUnit, ShardedUnit
from lightning_memviz.capture.torch_private.tensors import without_overrides
from lightning_memviz.model.blocks import Ints, Mask
from lightning_memviz.model.capture import Setup
from lightning_memviz.model.labels import COMMUNICATION, GRADIENTS, IN_BACKWARD, UNREDUCED
from lightning_memviz.model.origins import Layout, Origin
from lightning_memviz.replay.draft import NO_UNIT, Draft
from lightning_memviz.replay.phases import Activity

_Unit = TypeVar("_Unit", FlatUnit, ShardedUnit)


class FSDP(Strategy, Generic[_Unit]):
    @property
    @override
    def applies(self) -> bool:
        return any(self._units())

    @override
    def describe(self, setup: Setup) -> None:
        setup.is_sharded = True
        setup.fsdp_units = list(dict.fromkeys(name for name, _ in self._units()))

    @override
    def claim_communication(self, result: ScanResult) -> None:
        for name, unit in self._units():
            for tensor in unit.gathered:
                result.claim(tensor, name, COMMUNICATION, "", whole=True)
            for tensor in unit.unreduced:
                result.claim(tensor, name, GRADIENTS, UNREDUCED, whole=True)

    @override
    def classify(self, draft: Draft) -> None:
        """What FSDP allocates belongs to a unit. So do the results of backward that it frees: the full gradients."""
        blocks = draft.blocks
        made_in = draft.running.select(blocks.allocated_at)
        freed_in = draft.running.select(blocks.freed_at)
        freed_by_fsdp = (freed_in.activity == Activity.SHARDING) & ~blocks.overwritten
        is_gradient = (made_in.phase == IN_BACKWARD) & (made_in.activity == Activity.COMPUTING) & freed_by_fsdp
        chosen = is_gradient | (made_in.activity == Activity.SHARDING)

        # Where it is not known for which unit a block was allocated, the unit that frees it is its owner.
        by_free = freed_by_fsdp & (made_in.unit == NO_UNIT)
        owner = draft.running.select(np.where(by_free, blocks.freed_at, blocks.allocated_at))
        unit = np.where(owner.unit == NO_UNIT, self._unit_around_each_layer(draft)[owner.layer], owner.unit)
        blocks.layer[chosen] = unit[chosen]
        blocks.category[chosen] = COMMUNICATION
        self._name_roles(draft, chosen, is_gradient)

    def _name_roles(self, draft: Draft, chosen: Mask, is_gradient: Mask) -> None:
        """Tells what each of FSDP's blocks at the peak is for.

        A gathered weight keeps its shape while its storage is freed. A whole gradient has its weight's shape.
        """
        blocks = draft.blocks
        running = draft.running
        shapes = self._whole_layouts(draft)
        # What a call allocates while it frees whole gradients is for reducing them.
        begins_a_call = np.diff([running.activity, running.unit], prepend=0).any(axis=0)
        call = np.cumsum(begins_a_call)
        reduces = np.isin(call[blocks.allocated_at], call[blocks.freed_at[is_gradient]])
        turns: Counter[tuple[int, int]] = Counter()
        sizes = blocks.requested
        at_peak = blocks.alive(draft.peak_event())
        for block in np.flatnonzero(chosen & at_peak).tolist():
            key = int(blocks.layer[block]), int(sizes[block])
            fitting = shapes.get(key, [])
            if is_gradient[block]:
                only_layout = None
                if len(set(fitting)) == 1:  # backward makes them in an order of its own
                    only_layout = fitting[0]
                draft.roles[block] = Origin("whole gradient", only_layout)
            elif fitting and not reduces[block]:
                draft.roles[block] = Origin("gathered weight", fitting[turns[key] % len(fitting)])
                turns[key] += 1
            else:
                draft.roles[block] = Origin("FSDP buffer")

    def _whole_layouts(self, draft: Draft) -> dict[tuple[int, int], list[Layout]]:
        """Returns the layouts of the gathered weights, by their unit's layer and their size."""
        layouts = defaultdict(list)
        with without_overrides():
            for name, unit in self._units():
                for shape, dtype in unit.whole_shapes():
                    whole = layout(shape, dtype)
                    layouts[draft.layers.get(name, 0), whole.size].append(whole)
        return layouts

    def _unit_around_each_layer(self, draft: Draft) -> Ints:
        units = {name for name, _ in self._units()}
        around = []
        for name in draft.layers:
            while name and name not in units:
                name = name.rpartition(".")[0]
            around.append(draft.layers.get(name, 0))
        return np.array(around, dtype=np.int64)

    def _units(self) -> Iterator[tuple[str, _Unit]]:
        """Yields each unit with its layer. They are read anew each time, as their tensors come and go."""
        raise NotImplementedError
