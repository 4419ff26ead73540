"""These rules say what a long run keeps, so that its memory and files level off."""

from collections.abc import Mapping, Sequence

from lightning_memviz.model.capture import Sample, Trace

# A run keeps its first traces, its latest ones, and the worst of those between.
FIRST_TRACES = 32
WORST_TRACES = 8
LATEST_TRACES = 24
MAX_TRACES = FIRST_TRACES + WORST_TRACES + LATEST_TRACES
MAX_SAMPLES = 1024
_EXTREMES = ("allocated_bytes", "reserved_bytes", "device_used_bytes", "host_rss_bytes")


def trace_to_drop(traces: Sequence[Trace], peaks: Mapping[int, int]) -> Trace | None:
    """Past the limit, returns the smallest trace that is neither among the first nor the latest."""
    if len(traces) <= MAX_TRACES:
        return None
    smallest_first = sorted(traces, key=lambda trace: peaks[trace.index])
    worst_of_stage = {trace.position.stage: trace for trace in smallest_first}

    def importance(trace: Trace) -> tuple[bool, int]:
        is_worst_of_its_stage = worst_of_stage[trace.position.stage] is trace
        return is_worst_of_its_stage, peaks[trace.index]

    return min(traces[FIRST_TRACES:-LATEST_TRACES], key=importance)


def thin_history(history: list[Sample], limit: int = MAX_SAMPLES) -> list[Sample]:
    """Past the limit, splits the run into equal windows, and keeps each counter's extremes in each of them."""
    if len(history) <= limit:
        return history
    count = limit // (2 * len(_EXTREMES) + 3)  # leaves room for more before the next thinning
    windows: dict[int, list[int]] = {}
    for index, sample in enumerate(history):
        window = sample.batch * count // (history[-1].batch + 1)
        windows.setdefault(window, []).append(index)
    keep = {0, len(history) - 1}
    for indices in windows.values():
        for name in _EXTREMES:
            values = {index: getattr(history[index], name) or 0 for index in indices}
            first_lowest = min(indices, key=values.__getitem__)
            last_highest = max(reversed(indices), key=values.__getitem__)
            keep.update((first_lowest, last_highest))
    return [history[index] for index in sorted(keep)]
