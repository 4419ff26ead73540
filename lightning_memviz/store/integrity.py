"""This module checks a capture from a file, well enough that no analysis can fail on it."""

from typing import Any

import msgspec
import numpy as np

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.blocks import MAX_NUMBER, BlockTable, Column, Columns
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.findings import Verbatim
from lightning_memviz.model.labels import CATEGORIES, PHASES

MAX_LAYER_DEPTH = 200  # the tree is walked by recursion


def require(condition: bool, key: str) -> None:
    if not condition:
        raise MemvizError(f"the capture is damaged (bad or missing {key!r})")


def check(capture: Capture) -> None:
    for key, figures in (("findings", capture.findings), ("failures", capture.failures), ("plan", capture.setup.plan)):
        require(_is_in_range(msgspec.to_builtins(figures)), key)
    require(all(each.details != Verbatim([]) for each in capture.findings), "sentences")
    for trace in capture.traces:
        for table in trace.tables:
            _check_table(table)


def _is_in_range(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_in_range, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_in_range, value))
    if isinstance(value, int | float):
        return abs(value) < MAX_NUMBER  # false for NaN too
    return True


def _check_table(table: BlockTable) -> None:
    events = len(table.time_us)
    require(events > 0 and int(table.time_us.max()) < MAX_NUMBER, "time_us")
    require(table.layers[:1] == [""] and table.tensors[:1] == [""], "layers")
    require(table.texts[:1] == [""] and len(table.descriptions.op) > 0, "texts")
    if max(map(len, table.layers)) >= MAX_LAYER_DEPTH:
        require(max(layer.count(".") for layer in table.layers) < MAX_LAYER_DEPTH, "layers")
    require(table.failed_at is None or 0 <= table.failed_at < events, "failed_at")

    limits = {
        "layer": len(table.layers),
        "category": len(CATEGORIES),
        "tensor": len(table.tensors),
        "phase": len(PHASES),
        "allocated_at": events,
        "freed_at": events + 1,
        "start": events,
        "description": len(table.descriptions.op),
        **dict.fromkeys(vars(table.descriptions), len(table.texts)),
    }
    for columns in (table.blocks, table.phases, table.reserved, table.descriptions):
        _check_columns(columns, limits)
    require(bool((table.blocks.allocated_at < table.blocks.freed_at).all()), "freed_at")
    require(_starts_at_zero_and_rises(table.phases.start), "phases")
    require(not len(table.reserved.start) or _starts_at_zero_and_rises(table.reserved.start), "reserved")


def _check_columns(columns: Columns, limits: dict[str, int]) -> None:
    length = max(map(len, vars(columns).values()))
    for name, column in vars(columns).items():
        require(len(column) == length and int(column.max(initial=0)) < limits.get(name, MAX_NUMBER), name)


def _starts_at_zero_and_rises(column: Column) -> bool:
    return len(column) > 0 and column[0] == 0 and bool(np.all(column[:-1] < column[1:]))
