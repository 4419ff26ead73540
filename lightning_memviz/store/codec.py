"""A capture as versioned, compressed JSON."""

import gzip
import io
import json
from typing import Any

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.run import Capture
from lightning_memviz.store.fields import require
from lightning_memviz.store.files import UNKNOWN_FORMAT, parse_document
from lightning_memviz.store.migrations import MIGRATIONS
from lightning_memviz.store.schema import CAPTURE

FORMAT = "lightning-memviz"
VERSION = 2
MAX_WORLD_SIZE = 2**20


def encode(capture: Capture) -> bytes:
    document = {"format": FORMAT, "version": VERSION, **CAPTURE.encode(capture)}
    return gzip.compress(json.dumps(document, separators=(",", ":")).encode(), compresslevel=1, mtime=0)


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
    except (KeyError, TypeError, AttributeError) as error:
        raise MemvizError(f"the capture is damaged ({error!r})") from error
    capture: Capture = CAPTURE.decode(document, "capture")
    require(0 <= capture.rank < capture.world_size <= MAX_WORLD_SIZE, "rank")
    return capture
