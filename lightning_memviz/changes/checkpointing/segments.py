"""Chooses the layers to checkpoint, from the block table alone."""

import math
from collections import defaultdict
from typing import Literal, NamedTuple

from lightning_memviz.changes.checkpointing.recomputing import checkpointed
from lightning_memviz.model.blocks import Blocks
from lightning_memviz.model.job import TracedBatch
from lightning_memviz.model.labels import ACTIVATIONS, IN_OPTIMIZER
from lightning_memviz.model.names import joined, parent_of
from lightning_memviz.model.view import TableView

_PARENTS_TRIED = 4  # each costs a replay
_LEAST_SHARE = 1 / 50  # of its parent's activations, for a named layer to be worth a checkpoint
_ABOUT_AS_GOOD = 0.1  # of the best saving


class Segments(NamedTuple):
    """This is one way to checkpoint the children of a layer."""

    how: Literal["each numbered", "each named", "sequential"]
    parent: str
    layers: list[list[str]]  # of each checkpointed call. A sequence's last segment is not one.

    @property
    def location(self) -> str:
        if self.how == "each numbered":
            return joined(self.parent, "*")
        return self.parent


def best(batch: TracedBatch) -> Segments | None:
    """Returns the simplest way that saves about as much as any."""
    ways, view = _ways(batch), TableView(batch.table)
    before = _without_the_update(view.blocks, view)
    savings = [before - _without_the_update(checkpointed(way.layers, batch, view), view) for way in ways]
    most = max(savings, default=0)
    good = (way for way, saved in zip(ways, savings, strict=True) if saved >= most - _ABOUT_AS_GOOD * abs(most))
    return next(good, None)


def _without_the_update(blocks: Blocks, view: TableView) -> int:
    """The optimizer's scratch may hide the saving until other changes are made too."""
    return blocks.lifetimes(view.phase_at[blocks.allocated_at.astype(int)] != IN_OPTIMIZER).peak()


def _ways(batch: TracedBatch) -> list[Segments]:
    """Returns ways for the containers that hold the most activations, with the simplest first."""
    needless = set(batch.capture.setup.layers_off_the_gradients_path)  # freezing them saves more
    children: dict[str, list[str]] = defaultdict(list)
    for name in batch.table.layers:
        if name and name not in needless:
            children[parent_of(name)].append(name)
    held = {path: node.total_bytes for path, node in batch.tree(ACTIVATIONS, maxima=True).walk()}

    def is_a_stack(parent: str) -> bool:
        return all(child.rpartition(".")[2].isdigit() for child in children[parent])

    def is_a_block(name: str, parent: str) -> bool:
        is_only_a_list = name not in children or (is_a_stack(name) and len(children[name]) == 1)
        return not is_only_a_list and held.get(name, 0) > _LEAST_SHARE * held[parent]

    containers = [path for path in held if len(children.get(path, ())) > 1]
    largest = sorted(containers, key=lambda parent: -held[parent])[:_PARENTS_TRIED]
    found = []
    for parent in sorted(largest, key=lambda parent: not is_a_stack(parent)):
        members = children[parent]
        if not is_a_stack(parent):
            blocks = [[name] for name in members if is_a_block(name, parent)]
            if len(blocks) > 1:
                found.append(Segments("each named", parent, blocks))
        elif all(name in children for name in members):
            found.append(Segments("each numbered", parent, [[name] for name in members]))
        else:
            found.append(Segments("sequential", parent, _in_runs(members)))
    return sorted(found, key=lambda way: way.how != "each numbered")


def _in_runs(members: list[str]) -> list[list[str]]:
    """The square root of their number is the best count of segments."""
    count = math.isqrt(len(members))
    size = len(members) // count
    return [members[at * size : (at + 1) * size] for at in range(count - 1)]
