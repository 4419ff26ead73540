"""In JSON, a column of a block table is the base64 of unsigned little-endian integers."""

import base64
import weakref
from typing import Any, Literal

import msgspec
import numpy as np

from lightning_memviz.model.blocks import Column

# The ranks of a job record mostly the same columns, and a thousand ranks are held at once. Equal columns are shared.
_known: weakref.WeakValueDictionary[int, Column] = weakref.WeakValueDictionary()
_SAMPLED = 31  # one byte in so many is hashed


class _Packed(msgspec.Struct):
    width: Literal[1, 2, 4, 8]
    base64: bytes


def pack(column: Column) -> dict[str, Any]:
    little_endian = column.astype(f"<u{column.itemsize}")
    return {"width": column.itemsize, "base64": base64.b64encode(little_endian.data).decode()}


def unpack(value: Any) -> Column:
    packed = msgspec.convert(value, _Packed)
    raw = packed.base64
    column = np.frombuffer(raw, f"<u{packed.width}")
    key = hash((len(raw), raw[::_SAMPLED]))
    known = _known.setdefault(key, column)
    if known.base == raw and known.dtype == column.dtype:
        return known
    return column
