"""Brings the JSON of an older capture up to date, one format version at a time."""

from collections.abc import Callable
from typing import Any

Document = dict[str, Any]


def _from_version_1(document: Document) -> None:
    renamed = {
        "born": "allocated_at",
        "died": "freed_at",
        "unsharded": "unsharded_size",
        "stretch_start": "segment_start",
        "stretch_phase": "segment_phase",
        "stretch_layer": "segment_layer",
        "peak_reserved": "peak_reserved_bytes",
    }
    empty = {"width": 1, "base64": ""}
    added = {"rounding": empty, "reserved_from": empty, "reserved_bytes": empty, "outside_bytes": None}
    document["setup"]["expandable_segments"] = False
    for trace in document["traces"]:
        tables = ({renamed.get(key, key): value for key, value in table.items()} for table in trace.pop("ledgers"))
        trace.update(block_tables=[table | added for table in tables], warmup=False)


# Each changes a document in place, from its version to the next.
MIGRATIONS: dict[int, Callable[[Document], None]] = {1: _from_version_1}
