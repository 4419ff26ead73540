"""The keys of the current format version. docs/capture-format.md describes them.

The keys belong to the file. An attribute can be renamed freely, but a change to a key needs a migration.
"""

import numpy as np

from lightning_memviz.model.blocks import Blocks, BlockTable, Column, Descriptions, PhaseSegments, ReservedSteps
from lightning_memviz.model.run import (
    Capture,
    CounterPeak,
    Finding,
    Growth,
    KeptView,
    Plan,
    Point,
    Position,
    Sample,
    ScannedSize,
    Setup,
    Trace,
)
from lightning_memviz.store.fields import (
    FLAG,
    INTEGER,
    NUMBER,
    TEXT,
    ListOf,
    Optional,
    OrNull,
    PackedColumn,
    Record,
    Rows,
    SparseColumn,
    Texts,
)

_TEXTS, _COLUMN, _OPTIONAL_INTEGER = Texts(), PackedColumn(), INTEGER.or_null()


def _blocks(**columns: Column) -> Blocks:
    zeros = np.broadcast_to(np.uint8(0), len(columns["size"]))
    return Blocks(**columns | {name: zeros for name in ("rounding", "description") if not len(columns[name])})


_BLOCKS = Record(
    _blocks,
    size=("size", _COLUMN),
    allocated_at=("allocated_at", _COLUMN),
    freed_at=("freed_at", _COLUMN),
    layer=("layer", _COLUMN),
    category=("category", _COLUMN),
    tensor=("tensor", _COLUMN),
    unsharded_size=("unsharded_size", _COLUMN),
    rounding=("rounding", SparseColumn()),
    description=("description", SparseColumn()),
)
_DESCRIPTIONS = Record(
    Descriptions,
    op=("op", _COLUMN),
    shape=("shape", _COLUMN),
    dtype=("dtype", _COLUMN),
    source=("source", _COLUMN),
    code=("code", _COLUMN),
)
_PHASES = Record(PhaseSegments, start=("start", _COLUMN), phase=("phase", _COLUMN), layer=("layer", _COLUMN))
_RESERVED = Record(ReservedSteps, start=("start", _COLUMN), bytes=("size", _COLUMN))
_BLOCK_TABLE = Record(
    BlockTable,
    device=("device", TEXT),
    measured=("measured", FLAG),
    layers=("layers", _TEXTS),
    tensors=("tensors", _TEXTS),
    blocks=("blocks", _BLOCKS),
    time_us=("time_us", _COLUMN),
    phases=("phases", _PHASES),
    reserved=("reserved", _RESERVED),
    peak_reserved_bytes=("peak_reserved", _OPTIONAL_INTEGER),
    outside_bytes=("outside", _OPTIONAL_INTEGER),
    failed_at=("failed_at", _OPTIONAL_INTEGER),
    descriptions=("descriptions", _DESCRIPTIONS),
    texts=("texts", _TEXTS),
)
_POSITION = Record(
    Position,
    stage=("stage", TEXT),
    step=("step", INTEGER),
    epoch=("epoch", _OPTIONAL_INTEGER),
    global_step=("global_step", _OPTIONAL_INTEGER),
    batch_idx=("batch_idx", _OPTIONAL_INTEGER),
    batch_size=("batch_size", _OPTIONAL_INTEGER),
    shapes=("shapes", TEXT.or_null()),
)
_TRACE = Record(
    Trace,
    index=("index", INTEGER),
    position=("position", _POSITION),
    block_tables=("tables", ListOf(_BLOCK_TABLE)),
    compiled=("compiled", _TEXTS),
    complete=("complete", FLAG),
    warmup=("warmup", FLAG),
)
_HISTORY = Rows(
    Sample,
    stage=TEXT,
    step=INTEGER,
    batch=INTEGER,
    seconds=NUMBER,
    allocated_bytes=_OPTIONAL_INTEGER,
    reserved_bytes=_OPTIONAL_INTEGER,
    max_allocated_bytes=_OPTIONAL_INTEGER,
    device_used_bytes=_OPTIONAL_INTEGER,
    host_rss_bytes=INTEGER,
    worker_bytes=_OPTIONAL_INTEGER,
)
_FINDING = Record(
    Finding,
    code=("code", TEXT),
    rank=("rank", _OPTIONAL_INTEGER),
    location=("location", TEXT),
    bytes=("bytes", _OPTIONAL_INTEGER),
    message=("message", TEXT),
)
_POINT = Record(Point, label=("label", TEXT), step=("step", INTEGER), lines=("lines", _TEXTS))
_PLAN = Record(
    Plan,
    gpu=("gpu", TEXT),
    fits=("fits", FLAG),
    reserved_bytes=("reserved_bytes", INTEGER),
    allowance_bytes=("allowance_bytes", INTEGER),
)
_SETUP = Record(
    Setup,
    model=("model", TEXT),
    strategy=("strategy", TEXT),
    torch_version=("torch_version", TEXT),
    device=("device", TEXT),
    capacity_bytes=("capacity_bytes", _OPTIONAL_INTEGER),
    optimizers=("optimizers", _TEXTS),
    unfused_optimizers=("unfused_optimizers", _TEXTS),
    ddp_copies_gradients=("ddp_copies_gradients", FLAG),
    fsdp_units=("fsdp_units", _TEXTS),
    expandable_segments=("expandable_segments", FLAG),
    private_pool_bytes=("private_pool_bytes", INTEGER),
    bucket_elements=("bucket_elements", INTEGER),
    trained_elements=("trained_elements", INTEGER),
    plan=("plan", Optional(_PLAN)),
    name=("name", Optional(TEXT, "")),
    precision=("precision", Optional(TEXT, "")),
    untrained_layers=("untrained_layers", Optional(_TEXTS, ())),
    layers_off_the_gradients_path=("layers_off_the_gradients_path", Optional(_TEXTS, ())),
    idle_checkpointing=("idle_checkpointing", Optional(_TEXTS, ())),
    kept_views=(
        "kept_views",
        Optional(Rows(KeptView, layer=TEXT, tensor=TEXT, viewed_bytes=INTEGER, storage_bytes=INTEGER), ()),
    ),
)
_GROWTH = Record(Growth, location=("location", TEXT), scans=("scans", Rows(ScannedSize, batch=INTEGER, bytes=INTEGER)))
CAPTURE = Record(
    Capture,
    run_id=("run_id", TEXT),
    started=("started", NUMBER),
    rank=("rank", INTEGER),
    world_size=("world_size", INTEGER),
    revision=("revision", INTEGER),
    finished=("finished", FLAG),
    setup=("setup", _SETUP),
    traces=("traces", ListOf(_TRACE)),
    history=("history", _HISTORY),
    findings=("findings", ListOf(_FINDING)),
    points=("points", ListOf(_POINT)),
    counter_peak=("counter_peak", OrNull(Record(CounterPeak, bytes=("size", INTEGER), when=("when", TEXT)))),
    growth=("growth", Optional(ListOf(_GROWTH), ())),
)
