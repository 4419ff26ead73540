"""Brings the JSON of an older capture up to date, one format version at a time."""

import re
from collections.abc import Callable
from typing import Any

from lightning_memviz.store import columns

Document = dict[str, Any]


def _from_version_1(document: Document) -> None:
    for trace in document["traces"]:
        trace["block_tables"] = [_table_from_version_1(table) for table in trace["ledgers"]]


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


def _from_version_2(document: Document) -> None:
    """Failures, gaps and a plan's notes were all findings, and each finding had a message in place of its figures."""
    old, plan = document["findings"], document["setup"].get("plan")
    document.update(findings=[], failures=[], gaps=[])
    document["setup"]["knows_needs"] = False
    for described in (table["descriptions"] for trace in document["traces"] for table in trace["block_tables"]):
        described["needed"] = described["holder"] = columns.pack(columns.unpack(described["op"]) * 0)
    if plan:
        plan["notes"] = {"verbatim": []}
    for finding in old:
        if finding["code"] == "oom":
            document["failures"].append(_failure_from_version_2(finding, document))
        elif finding["code"] != "not_measured":
            sentences = re.split(r"(?<=\.) ", finding["message"], maxsplit=1)
            document["findings"].append({**finding, "details": {"verbatim": {"sentences": sentences}}})
        elif plan and finding["location"] == "plan":
            plan["notes"]["verbatim"].append(finding["message"])
        else:
            document["gaps"].append(finding)


def _failure_from_version_2(finding: Document, document: Document) -> Document:
    message = finding["message"]
    device = re.match(r"Out of memory on (\S+)", message)
    phases = re.findall(r" during (forward|backward|optimizer|other)\b", message.partition("\n")[0]) or ["other"]
    batch = re.search(r"^Stage (\w+), step (\d{1,18})", message, re.MULTILINE)
    allocation = {
        "device": device[1] if device else document["setup"]["device"],
        "size": finding["bytes"],
        "phase": phases[-1],
        "layer": None if finding["location"] == phases[-1] else finding["location"],
    }
    position = batch and {"stage": batch[1], "step": int(batch[2])}
    return {"rank": document["rank"], "allocation": allocation, "position": position, "verbatim": message}


def _from_version_3(document: Document) -> None:
    if plan := document["setup"].get("plan"):
        notes = plan["notes"]
        notes["blocked"] = [{"kind": "upload", "name": host} for host in notes.get("hosts", [])]


# Each changes a document in place, from its version to the next.
MIGRATIONS: dict[int, Callable[[Document], None]] = {1: _from_version_1, 2: _from_version_2, 3: _from_version_3}
