"""The migrations bring the JSON of an older capture up to date, one format version at a time."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from lightning_memviz.store import columns

Document = dict[str, Any]


def _from_version_1(document: Document) -> None:
    for trace in document["traces"]:
        trace["block_tables"] = [_table_from_version_1(table) for table in trace["ledgers"]]


def _table_from_version_1(old: Document) -> Document:
    empty = {"width": 1, "base64": ""}
    one_zero = {"width": 1, "base64": "AA=="}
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
    """Sorts the old findings into findings, failures, gaps and a plan's notes.

    In version 2 these were all findings, and each had a message in place of its figures.
    """
    old = document["findings"]
    plan = document["setup"].get("plan")
    document.update(findings=[], failures=[], gaps=[])
    document["setup"]["knows_needs"] = False
    for trace in document["traces"]:
        for table in trace["block_tables"]:
            described = table["descriptions"]
            zeros = columns.pack(columns.unpack(described["op"]) * 0)
            described.update(needed=zeros, holder=zeros)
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
    first_line = message.partition("\n")[0]
    phases = re.findall(r" during (forward|backward|optimizer|other)\b", first_line) or ["other"]
    phase = phases[-1]
    named = re.match(r"Out of memory on (\S+)", message)
    device = named[1] if named else document["setup"]["device"]
    allocation = {"device": device, "size": finding["bytes"], "phase": phase, "layer": None}
    if finding["location"] != phase:
        allocation["layer"] = finding["location"]
    position = None
    if batch := re.search(r"^Stage (\w+), step (\d{1,18})", message, re.MULTILINE):
        position = {"stage": batch[1], "step": int(batch[2])}
    return {"rank": document["rank"], "allocation": allocation, "position": position, "verbatim": message}


def _from_version_3(document: Document) -> None:
    """Turns gaps and shapes from text into data, and a plan's flags into notes."""
    document["gaps"] = [
        {"kind": "verbatim", "location": gap["location"], "names": [gap["message"]]} for gap in document["gaps"]
    ]
    if document["setup"].get("strategy"):  # only Lightning's Trainer gave one
        document["setup"]["framework"] = "lightning"
    last_traces = [failure.get("last_trace") for failure in document["failures"]]
    for holder in filter(None, [*document["traces"], *document["failures"], *last_traces]):
        if position := holder.get("position"):
            position["shapes"] = _shapes_from_text(position.get("shapes") or "")
    if plan := document["setup"].get("plan"):
        flags = plan["notes"]
        plan["notes"] = list(_notes_from_flags(flags, plan, document["traces"]))
        plan.update({key: flags[key] for key in _NOW_OF_THE_PLAN if key in flags})


_SHAPE = re.compile(r"(?:^|, )(?:(.*?): )??(?:\[([\d, ]*)\]|(\d+) (strings|items|elements))(?=, |$)", re.DOTALL)
_NOW_OF_THE_PLAN = ("allowance", "communicators", "failed_allocation", "scans")
_FLAGS = {  # and the kind of note that each has become
    "catches_the_failure": "catches_the_failure",
    "is_cut_short": "cut_short",
    "reloads_data": "reloads_data",
    "cut_evaluation": "cut_evaluation",
    "skipped_evaluation": "unread_loader",
    "skipped_checkpoint": "skipped_checkpoint",
    "skipped_batch_size_search": "skipped_tuner",
    "fits_again": "fits_again",
    "lacks_cudnn": "lacks_cudnn",
}
_LISTS = {
    "verbatim": "verbatim",
    "failed_hooks": "failed_hook",
    "cudnn_gaps": "cudnn_gap",
    "files": "discarded_file",
    "hosts": "dropped_upload",
    "refused": "refused_write",
}


def _shapes_from_text(text: str) -> list[Any]:
    shapes = []
    for match in _SHAPE.finditer(text):
        name, sizes, length, items = match.groups()
        numbers = re.findall(r"\d+", sizes or length or "")
        shapes.append([name, [int(number) for number in numbers], items or ""])
    return shapes


def _notes_from_flags(flags: Document, plan: Document, traces: list[Document]) -> Iterator[Document]:
    for flag, kind in _FLAGS.items():
        if flags.get(flag):
            yield {"kind": kind}
    for key, kind in _LISTS.items():
        for name in flags.get(key, ()):
            yield {"kind": kind, "name": name}
    for read in flags.get("reads", ()):
        yield {"kind": "value_read", "name": read["got"], "line": read["line"]}
    if flags.get("lacks_kernels"):
        yield {"kind": "lacks_kernels", "name": plan["gpu"]}
    if flags.get("steps_awaited"):
        yield {"kind": "seldom_optimizer", "number": flags["steps_awaited"]}

    if plan["fits"] and flags.get("smaller_workspaces"):
        yield {"kind": "smaller_workspaces"}
    elif plan["fits"] and flags.get("retries"):
        yield {"kind": "empties_the_cache"}

    if flags.get("skipped_epochs") == "time":
        yield {"kind": "slow_epochs", "number": flags["last_epoch"]}
    elif flags.get("skipped_epochs"):
        yield {"kind": "failed_epoch", "name": flags["skipped_epochs"], "number": flags["last_epoch"]}

    stage = flags.get("stage", "fit")
    has_no_trainer = flags.get("has_no_trainer")
    if stage != "fit" and has_no_trainer:
        yield {"kind": "only_inference"}
    elif stage != "fit":
        yield {"kind": "only_one_method", "name": stage}
    elif has_no_trainer and all(trace["position"]["stage"] == "train" for trace in traces):
        yield {"kind": "no_evaluation"}


# Each changes a document in place, from its version to the next.
MIGRATIONS: dict[int, Callable[[Document], None]] = {1: _from_version_1, 2: _from_version_2, 3: _from_version_3}
