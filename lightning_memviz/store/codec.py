"""A capture is stored as versioned, compressed JSON. msgspec checks and converts the fields.

Python's own `json` reads and writes the text, because msgspec refuses UTF-16 and paths that are not valid Unicode.
"""

import gzip
import io
import json
import sys
from typing import Any

import msgspec
import numpy as np

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.capture import Capture
from lightning_memviz.store import columns
from lightning_memviz.store.files import UNKNOWN_FORMAT, parse_document
from lightning_memviz.store.integrity import require
from lightning_memviz.store.migrations import MIGRATIONS
from lightning_memviz.store.schema import DETAILS, StoredCapture, StoredTable

FORMAT = "lightning-memviz"
VERSION = 4
_KINDS = {kind: key for key, kind in DETAILS.items()}
_SPARSE = ("rounding", "description")  # these columns are left empty when all of them is zero


def encode(capture: Capture) -> bytes:
    stored = msgspec.convert(capture, StoredCapture, from_attributes=True)
    for finding in stored.findings:
        finding.details = {_KINDS[type(finding.details)]: finding.details}
    for table in _tables(stored):
        for name in _SPARSE:
            column = getattr(table.blocks, name)
            if not column.any():
                setattr(table.blocks, name, column[:0])
    document = {"format": FORMAT, "version": VERSION, **msgspec.to_builtins(stored, enc_hook=columns.pack)}
    data = json.dumps(document, separators=(",", ":")).encode()
    return gzip.compress(data, compresslevel=1, mtime=0)


def decode(data: bytes) -> Capture:
    return from_document(parse_document(io.BytesIO(data)))


def from_document(document: Any) -> Capture:
    """Checks the shape and types of parsed JSON. ``integrity`` checks what the columns hold."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise MemvizError(UNKNOWN_FORMAT)
    version: Any = document.get("version")
    require(type(version) is int and version >= 1, "version")
    if version > VERSION:
        raise MemvizError(f"format version {version} is newer than this release reads: upgrade lightning-memviz")
    try:
        for older in range(version, VERSION):
            MIGRATIONS[older](document)
        stored = msgspec.convert(document, StoredCapture, dec_hook=lambda _, each: columns.unpack(each))
        capture = _capture_of(stored)
    except msgspec.ValidationError as error:
        raise MemvizError(f"the capture is damaged ({error})") from error
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise MemvizError(f"the capture is damaged ({error!r})") from error
    require(0 <= capture.rank < capture.world_size, "rank")
    return capture


def _capture_of(stored: StoredCapture) -> Capture:
    for finding in stored.findings:
        require(isinstance(finding.details, dict) and len(finding.details) == 1, "details")
        ((kind, details),) = finding.details.items()
        require(kind in DETAILS, "details")
        finding.details = msgspec.convert(details, DETAILS[kind])
    for table in _tables(stored):
        for name in _SPARSE:
            if not len(getattr(table.blocks, name)):
                setattr(table.blocks, name, np.broadcast_to(np.uint8(0), len(table.blocks.size)))
        for texts in (table.layers, table.tensors, table.texts):  # they are the same on a thousand ranks
            texts[:] = map(sys.intern, texts)
    return msgspec.convert(stored, Capture, from_attributes=True)


def _tables(stored: StoredCapture) -> list[StoredTable]:
    tables = []
    for trace in stored.traces:
        tables += trace.tables
    return tables
