"""A capture as versioned, compressed JSON."""

import base64
import binascii
import dataclasses
import functools
import gzip
import io
import json
import sys
import types
import typing
import weakref
from array import array
from typing import Any

from lightning_memviz.errors import MemvizError
from lightning_memviz.records import MAX_NUMBER, TYPECODES, Capture, Column, Reading
from lightning_memviz.store.files import parse_json

FORMAT = "lightning-memviz"
VERSION = 1
MAX_WORLD_SIZE = 2**20

# The ranks of a job record mostly the same columns, and a thousand of them are held at once.
_columns: weakref.WeakValueDictionary[int, Column] = weakref.WeakValueDictionary()


def encode(capture: Capture) -> bytes:
    document = {"format": FORMAT, "version": VERSION, **_to_json(capture)}
    return gzip.compress(json.dumps(document, separators=(",", ":")).encode(), compresslevel=1, mtime=0)


def decode(data: bytes) -> Capture:
    return from_document(parse_json(io.BytesIO(data)))


def from_document(document: Any) -> Capture:
    """Checks the shape and types of parsed JSON. ``analysis.integrity`` checks what the columns hold."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise MemvizError("not a memviz capture or a torch.profiler trace")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise MemvizError(f"format version {version} is newer than this release reads: upgrade lightning-memviz")
    require(version == VERSION, "version")
    capture: Capture = _from_json(Capture, document, "capture")
    require(0 <= capture.rank < capture.world_size <= MAX_WORLD_SIZE, "rank")
    return capture


def require(condition: bool, name: str) -> None:
    if not condition:
        raise MemvizError(f"the capture is damaged (bad or missing {name!r})")


def _to_json(value: Any) -> Any:
    if isinstance(value, array):
        return {"width": value.itemsize, "base64": base64.b64encode(_little_endian(value)).decode()}
    if isinstance(value, list):
        if value and type(value[0]) is Reading:
            return value  # as rows: there are many
        return value if value and type(value[0]) is str else [_to_json(item) for item in value]
    if dataclasses.is_dataclass(value) or isinstance(value, tuple):
        record: Any = type(value)
        return {name: _to_json(getattr(value, name)) for name in _fields(record)}
    return value


@functools.cache
def _fields(record: Any) -> dict[str, Any]:
    return typing.get_type_hints(record)


def _from_json(kind: Any, value: Any, name: str) -> Any:
    if kind is array:
        return _column(value, name)
    if kind in (int, float, str, bool) or isinstance(kind, types.UnionType):
        return _scalars(kind, [value], name)[0]
    if typing.get_origin(kind) is not list:
        require(type(value) is dict, name)
        return kind(**{key: _from_json(hint, value.get(key), key) for key, hint in _fields(kind).items()})

    require(type(value) is list, name)
    (item,) = typing.get_args(kind)
    if item is str:
        return list(map(sys.intern, _scalars(str, value, name)))
    if item is not Reading:
        return [_from_json(item, entry, name) for entry in value]
    require(set(map(type, value)) <= {list} and set(map(len, value)) <= {len(Reading._fields)}, name)
    for hint, values in zip(_fields(Reading).values(), zip(*value, strict=True), strict=False):
        _scalars(hint, values, name)
    return list(map(Reading._make, value))


def _scalars(kind: Any, values: Any, name: str) -> Any:
    allowed = set(typing.get_args(kind) or ((int, float) if kind is float else (kind,)))
    require(set(map(type, values)) <= allowed, name)
    if int in allowed:
        require(sum(map(abs, filter(None, values))) < MAX_NUMBER * len(values), name)  # false for NaN too
    return values


def _column(value: Any, name: str) -> Column:
    require(type(value) is dict and type(value.get("width")) is int and value["width"] in TYPECODES, name)
    try:
        raw = binascii.a2b_base64(value.get("base64"))
        values = _little_endian(array(TYPECODES[value["width"]], raw))
    except (TypeError, ValueError):
        require(False, name)
    known = _columns.setdefault(hash(raw), values)
    return known if known == values else values


def _little_endian(values: Column) -> Column:
    if sys.byteorder == "big":
        values = values[:]
        values.byteswap()
    return values
