"""Brings the JSON of an older capture up to date, one format version at a time."""

from collections.abc import Callable
from typing import Any

Document = dict[str, Any]


def _from_version_1(document: Document) -> None:
    document["setup"].update(expandable_segments=False, private_pool_bytes=0, bucket_elements=0, trained_elements=0)
    for trace in document["traces"]:
        trace.update(block_tables=[_table_from_version_1(table) for table in trace["ledgers"]], warmup=False)


def _table_from_version_1(old: Document) -> Document:
    empty, one_zero = ({"width": 1, "base64": data} for data in ("", "AA=="))
    blocks = {key: old[key] for key in ("size", "layer", "category", "tensor")}
    blocks.update(allocated_at=old["born"], freed_at=old["died"], unsharded_size=old["unsharded"])
    blocks.update(rounding=empty, description=empty)
    return {
        **{key: old[key] for key in ("device", "measured", "layers", "tensors", "time_us")},
        "blocks": blocks,
        "phases": {key: old[f"stretch_{key}"] for key in ("start", "phase", "layer")},
        "reserved": {"start": empty, "bytes": empty},
        "peak_reserved_bytes": old.get("peak_reserved"),
        "outside_bytes": None,
        "failed_at": old.get("failed_at"),
        "descriptions": dict.fromkeys(("op", "shape", "dtype", "source", "code"), one_zero),
        "texts": [""],
    }


# Each changes a document in place, from its version to the next.
MIGRATIONS: dict[int, Callable[[Document], None]] = {1: _from_version_1}
