"""Merges a folder as rank 0 or a laptop would, in a process of its own: `merge.py FOLDER`."""

import json
import resource
import sys
import time
from pathlib import Path

started = time.perf_counter()
from lightning_memviz import load  # noqa: E402

profile = load(sys.argv[1])
rows = [
    len(getattr(profile, table)) for table in ("batches", "layers", "allocations", "timeline", "history", "findings")
]
profile.to_html(Path(sys.argv[1], "report.html"))
seconds = time.perf_counter() - started
status = Path("/proc/self/status")  # ru_maxrss would include the parent's, from before exec
peak = (
    int(status.read_text().split("VmHWM:")[1].split()[0])
    if status.exists()
    else resource.getrusage(0).ru_maxrss // 1024
)
print(json.dumps({"seconds": seconds, "gib": peak / 2**20, "rows": rows[1]}))
