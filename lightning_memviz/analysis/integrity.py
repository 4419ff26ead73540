"""Checks a capture from a file well enough that no analysis can trip over it."""

import numpy as np

from lightning_memviz.records import CATEGORIES, MAX_NUMBER, PHASES, Capture, Column, Ledger
from lightning_memviz.store.fields import require

MAX_LAYER_DEPTH = 200


def check(capture: Capture) -> None:
    for trace in capture.traces:
        for ledger in trace.ledgers:
            _check_ledger(ledger)


def _check_ledger(ledger: Ledger) -> None:
    moments, blocks, stretches = len(ledger.time_us), len(ledger.size), len(ledger.stretch_start)
    require(moments > 0 and ledger.layers[:1] == [""] and ledger.tensors[:1] == [""], "ledger")
    if max(map(len, ledger.layers)) >= MAX_LAYER_DEPTH:
        require(max(layer.count(".") for layer in ledger.layers) < MAX_LAYER_DEPTH, "layers")
    require(ledger.failed_at is None or 0 <= ledger.failed_at < moments, "failed_at")
    for name, length, limit in (
        ("size", blocks, MAX_NUMBER),
        ("unsharded", blocks, MAX_NUMBER),
        ("rounding", blocks if ledger.rounding else 0, MAX_NUMBER),
        ("reserved", len(ledger.reserved_from), MAX_NUMBER),
        ("reserved_from", len(ledger.reserved), moments),
        ("time_us", moments, MAX_NUMBER),
        ("born", blocks, moments),
        ("died", blocks, moments + 1),
        ("layer", blocks, len(ledger.layers)),
        ("category", blocks, len(CATEGORIES)),
        ("tensor", blocks, len(ledger.tensors)),
        ("stretch_start", stretches, moments),
        ("stretch_phase", stretches, len(PHASES)),
        ("stretch_layer", stretches, len(ledger.layers)),
    ):
        values = np.asarray(getattr(ledger, name))
        require(len(values) == length and int(values.max(initial=0)) < limit, name)
    require(bool((np.asarray(ledger.born) < np.asarray(ledger.died)).all()), "died")
    require(_starts_at_zero_and_rises(ledger.stretch_start), "segment_start")
    require(not ledger.reserved or _starts_at_zero_and_rises(ledger.reserved_from), "reserved_from")


def _starts_at_zero_and_rises(column: Column) -> bool:
    values = np.asarray(column)
    return len(values) > 0 and values[0] == 0 and bool((values[:-1] < values[1:]).all())
