"""A capture as versioned, compressed JSON."""

import dataclasses
import functools
import gzip
import io
import json
import sys
import types
import typing
from array import array
from typing import Any

from lightning_memviz.errors import MemvizError
from lightning_memviz.records import CATEGORIES, PHASES, Capture, Ledger, column
from lightning_memviz.store.files import parse_json

FORMAT = "lightning-memviz"
VERSION = 1
MAX_LAYER_DEPTH = 200
MAX_WORLD_SIZE = 2**20
_MAX_NUMBER = 2**53  # sums are made in doubles, in numpy and in the page


def encode(capture: Capture) -> bytes:
    document = {"format": FORMAT, "version": VERSION, **_to_json(capture)}
    return gzip.compress(json.dumps(document, separators=(",", ":")).encode(), compresslevel=1, mtime=0)


def decode(data: bytes) -> Capture:
    return from_document(parse_json(io.BytesIO(data)))


def is_capture(document: Any) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def from_document(document: Any) -> Capture:
    """Check parsed JSON well enough that no analysis can trip over it."""
    if not is_capture(document):
        raise MemvizError("not a memviz capture or a torch.profiler trace")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise MemvizError(f"format version {version} is newer than this release reads: upgrade lightning-memviz")
    try:
        _require(version == VERSION, "version")
        capture: Capture = _from_json(Capture, document, "capture")
        _require(0 <= capture.rank < capture.world_size <= MAX_WORLD_SIZE, "rank")
        for trace in capture.traces:
            for ledger in trace.ledgers:
                _check(ledger)
    except (TypeError, OverflowError) as error:
        raise MemvizError(f"the capture is damaged ({error})") from error
    return capture


def _to_json(value: Any) -> Any:
    if isinstance(value, array):
        return value.tolist()
    if dataclasses.is_dataclass(value) or isinstance(value, tuple):
        record: Any = type(value)
        return {name: _to_json(getattr(value, name)) for name in _fields(record)}
    if isinstance(value, list) and value and not isinstance(value[0], str):
        return [_to_json(item) for item in value]
    return value


@functools.cache
def _fields(record: Any) -> dict[str, Any]:
    return typing.get_type_hints(record)


def _from_json(kind: Any, value: Any, name: str) -> Any:
    if isinstance(kind, types.UnionType):
        return None if value is None else _from_json(typing.get_args(kind)[0], value, name)
    if kind in (int, float):
        _require(type(value) in (int, kind) and abs(value) < _MAX_NUMBER, name)
        return value
    if kind in (str, bool):
        _require(type(value) is kind, name)
        return value
    if kind is array or typing.get_origin(kind) is list:
        _require(type(value) is list, name)
        if kind is array:
            return column(value)
        (item,) = typing.get_args(kind)
        # Interned, the ranks of a large job share one copy of each layer's name.
        return list(map(sys.intern, value)) if item is str else [_from_json(item, entry, name) for entry in value]
    _require(type(value) is dict, name)
    return kind(**{key: _from_json(hint, value.get(key), key) for key, hint in _fields(kind).items()})


def _check(ledger: Ledger) -> None:
    moments = len(ledger.time_us)
    _require(moments > 0 and ledger.layers[:1] == [""] and ledger.tensors[:1] == [""], "ledger")
    _require(max(layer.count(".") for layer in ledger.layers) < MAX_LAYER_DEPTH, "layers")
    _require(len(ledger.stretch_start) > 0 and ledger.stretch_start[0] == 0, "stretch_start")
    _require(ledger.failed_at is None or 0 <= ledger.failed_at < moments, "failed_at")
    blocks, stretches = len(ledger.size), len(ledger.stretch_start)
    for name, length, limit in (
        ("size", blocks, _MAX_NUMBER),
        ("unsharded", blocks, _MAX_NUMBER),
        ("time_us", moments, _MAX_NUMBER),
        ("born", blocks, moments),
        ("died", blocks, moments + 1),
        ("layer", blocks, len(ledger.layers)),
        ("category", blocks, len(CATEGORIES)),
        ("tensor", blocks, len(ledger.tensors)),
        ("stretch_start", stretches, moments),
        ("stretch_phase", stretches, len(PHASES)),
        ("stretch_layer", stretches, len(ledger.layers)),
    ):
        values = getattr(ledger, name)
        _require(len(values) == length and (256**values.itemsize <= limit or max(values, default=0) < limit), name)
    _require(all(map(int.__lt__, ledger.born, ledger.died)), "died")


def _require(condition: bool, name: str) -> None:
    if not condition:
        raise TypeError(f"bad or missing {name!r}")
