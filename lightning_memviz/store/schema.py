"""The keys of the current format version. docs/capture-format.md describes them.

The keys belong to the file. An attribute can be renamed freely, but a change to a key needs a migration.
"""

from lightning_memviz.records import Capture, Finding, Ledger, Point, Position, Reading, Setup, Trace
from lightning_memviz.store.fields import FLAG, INTEGER, NUMBER, TEXT, ListOf, PackedColumn, Record, Rows, Texts

_TEXTS, _COLUMN, _OPTIONAL_INTEGER = Texts(), PackedColumn(), INTEGER.or_null()

_BLOCK_TABLE = Record(
    Ledger,
    device=("device", TEXT),
    measured=("measured", FLAG),
    layers=("layers", _TEXTS),
    tensors=("tensors", _TEXTS),
    size=("size", _COLUMN),
    allocated_at=("born", _COLUMN),
    freed_at=("died", _COLUMN),
    layer=("layer", _COLUMN),
    category=("category", _COLUMN),
    tensor=("tensor", _COLUMN),
    unsharded_size=("unsharded", _COLUMN),
    rounding=("rounding", _COLUMN),
    time_us=("time_us", _COLUMN),
    segment_start=("stretch_start", _COLUMN),
    segment_phase=("stretch_phase", _COLUMN),
    segment_layer=("stretch_layer", _COLUMN),
    reserved_from=("reserved_from", _COLUMN),
    reserved_bytes=("reserved", _COLUMN),
    peak_reserved_bytes=("peak_reserved", _OPTIONAL_INTEGER),
    outside_bytes=("outside", _OPTIONAL_INTEGER),
    failed_at=("failed_at", _OPTIONAL_INTEGER),
)
_POSITION = Record(
    Position,
    stage=("stage", TEXT),
    step=("step", INTEGER),
    epoch=("epoch", _OPTIONAL_INTEGER),
    global_step=("global_step", _OPTIONAL_INTEGER),
    batch_idx=("batch_idx", _OPTIONAL_INTEGER),
    batch_size=("batch_size", _OPTIONAL_INTEGER),
)
_TRACE = Record(
    Trace,
    index=("index", INTEGER),
    position=("position", _POSITION),
    block_tables=("ledgers", ListOf(_BLOCK_TABLE)),
    compiled=("compiled", _TEXTS),
    complete=("complete", FLAG),
    warmup=("warmup", FLAG),
)
_HISTORY = Rows(
    Reading,
    stage=TEXT,
    step=INTEGER,
    batch=INTEGER,
    seconds=NUMBER,
    allocated_bytes=_OPTIONAL_INTEGER,
    reserved_bytes=_OPTIONAL_INTEGER,
    max_allocated_bytes=_OPTIONAL_INTEGER,
    device_used_bytes=_OPTIONAL_INTEGER,
    host_rss_bytes=INTEGER,
    worker_bytes=INTEGER,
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
)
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
)
