"""Reads the pickles of releases 0.1.0 and 0.2.0, which hold our inner objects. Later ones hold only plain values.

Each old module is registered as an empty one, whose classes do nothing but keep their attributes. A job is turned into
the documents of its release's capture format, so the migrations do the rest, and this file need not follow the model.

These pickles also name `model.job`, `model.blocks`, `model.view`, `analysis.forecast._Lines`, `profiler._Loop` and
`runtime.options`, for their attributes alone. The classes there must keep their names.
"""

import array
import collections
import functools
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_memviz.model.job import Job

State = dict[str, Any]

_OBJECTS = {
    "analysis.book": "Book",
    "analysis.forecasting": "_Lines",
    "analysis.job": "Batch Job",
    "capture.marks": "",
    "model.run": "Capture Position Setup Trace",
    "records": "Capture Ledger Position Setup Trace",
    "run": "",
    "run.handoff": "Handoff",
    "run.options": "Options",
    "tree": "",
}
# Named tuples, with the keys that they have in a file. The rows are lists there.
_TUPLES: dict[str, str] = {
    "CounterPeak": "bytes when",
    "Finding": "code rank location bytes message",
    "Growth": "location scans",
    "Plan": "gpu fits reserved_bytes allowance_bytes",
    "Point": "label step lines",
}
_ROWS = ("KeptView", "Reading", "Sample", "ScannedSize")
_MOVED = {
    "analysis.forecasting.Forecast": "analysis.forecast.Forecast",
    "capture.marks.inert": "old_pickles.inert",
    "tree.MemoryTree": "model.tree.MemoryTree",
}
_KEYS_OF_VERSION_2 = {
    ("Trace", "tables"): "block_tables",
    ("BlockTable", "peak_reserved"): "peak_reserved_bytes",
    ("BlockTable", "outside"): "outside_bytes",
    ("ReservedSteps", "size"): "bytes",
}


def inert(*args: Any) -> None:
    """Stands for a hook on a module that was pickled during a traced batch."""


def register() -> None:
    for name in _OBJECTS:
        module = module_from_spec(ModuleSpec(f"{__package__}.{name}", None, is_package=True))
        vars(module)["__getattr__"] = functools.partial(_old_member, name)
        sys.modules[module.__name__] = module
        # torch.load names what to allow as attributes: `lightning_memviz.run.options.Options`.
        parent, _, child = module.__name__.rpartition(".")
        if parent in sys.modules:
            setattr(sys.modules[parent], child, module)


def job_of(old: Any) -> "Job":
    from lightning_memviz.model.job import DamagedFile, Job
    from lightning_memviz.store import codec

    state = vars(old)
    captures = []
    for capture in state["captures"]:
        document = {"format": codec.FORMAT, "version": _format_version(capture), **_as_json(capture)}
        captures.append(codec.from_document(document))
    damaged = []
    for problem in state["problems"]:
        _, _, reason = problem.message.partition(" was left out. ")
        damaged.append(DamagedFile(problem.rank, reason))
    return Job(captures, damaged, whole=state["whole"])


def _format_version(capture: Any) -> int:
    if type(capture).__module__.endswith(".records"):
        return 1
    return 2


def forecast_lines(old: Any) -> State:
    import numpy as np

    state = vars(old)
    if "book" in state:
        table = vars(vars(state["book"])["ledger"])
        blocks = {"size": table["size"], "allocated_at": table["born"], "freed_at": table["died"]}
    else:
        table = vars(vars(state["view"])["table"])
        blocks = vars(table["blocks"])
    columns = {name: np.array(blocks[name], dtype=np.int64) for name in ("size", "allocated_at", "freed_at")}
    requested = np.maximum(columns["size"] - np.array(blocks.get("rounding", 0), dtype=np.int64), 0)
    slopes = {name: state[name] for name in ("slope", "least", "most", "unmatched")}
    on_host = table["device"] == "cpu"
    event_count = len(table["time_us"])
    return {"on_host": on_host, "event_count": event_count, "requested": requested, **columns, **slopes}


def callback_state(old: State) -> State:
    handoff = {name.removeprefix("_"): value for name, value in vars(old["_handoff"]).items()}
    return {**old, "_options": vars(old["_options"]), "_handoff": handoff}


def profiler_state(old: State) -> State:
    state = dict(old)
    loop_key = "_adapter"
    if "_subject" in state:
        loop_key = "_subject"
    loop = vars(state.pop(loop_key))
    return {**state, "_options": vars(state["_options"]), "_model": loop["_model"], "_optimizers": loop["_optimizers"]}


@functools.cache
def _old_member(module: str, name: str) -> Any:
    if moved := _MOVED.get(f"{module}.{name}"):
        home, _, member = moved.rpartition(".")
        return getattr(import_module(f"{__package__}.{home}"), member)
    full_name = f"{__package__}.{module}"
    if name in _OBJECTS[module].split():
        return type(name, (), {"__module__": full_name})
    if name in _TUPLES:
        return collections.namedtuple(name, _TUPLES[name], module=full_name)
    if name in _ROWS:
        return type(name, (tuple,), {"__module__": full_name, "__new__": lambda cls, *values: values})
    raise AttributeError(f"module {full_name!r} has no attribute {name!r}")


def _as_json(value: Any) -> Any:
    import numpy as np

    from lightning_memviz.store.columns import pack

    if isinstance(value, np.ndarray | array.array):
        return pack(np.asarray(value))
    if hasattr(value, "_asdict"):
        return {key: _as_json(each) for key, each in value._asdict().items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if hasattr(value, "__dict__"):
        kind = type(value).__name__
        return {_KEYS_OF_VERSION_2.get((kind, name), name): _as_json(each) for name, each in vars(value).items()}
    return value
