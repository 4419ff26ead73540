"""The replay of events that carry the allocator's total, as those of a profiler's trace do. The events are made up."""

from lightning_memviz import Profile
from lightning_memviz.analysis.job import Job
from lightning_memviz.analysis.replay import replay
from lightning_memviz.events import Allocations, Kind, Recording, Span
from lightning_memviz.records import Capture, Position, Trace

GPU, MIB = "cuda:0", 2**20


def profile_of(events, start):
    """Events are (time, address, size). Layer `a` runs from 10 to 50, and its backward from 60 to 80."""
    allocations, total = Allocations(), start
    for time, address, size in events:
        total += size
        if address is None:  # on a thread that is not profiled
            continue
        for column, value in (("time", time), ("address", address), ("size", size), ("total", total)):
            getattr(allocations, column).insert(0, value)  # threads' events come in any order
    spans = [Span(10, 50, Kind.MODULE, "a", 5, 6), Span(60, 80, Kind.NODE, None, 5)]
    recording = Recording(0, 100, ["a"], {GPU, "cpu"}, {GPU: allocations}, spans)
    trace = Trace(0, Position("train", 0), replay(recording))
    return Profile(Job([Capture("run", 0.0, traces=[trace])]))


def test_what_an_unheard_thread_does_is_read_from_the_totals():
    events = [(20, 1, 4 * MIB), (21, None, -4 * MIB), (22, 2, 512), (23, 3, 3 * MIB), (24, 3, -3 * MIB)]
    assert profile_of([*events, (25, 2, -512)], 0).peak_bytes == 4 * MIB
    assert profile_of([*events, (25, None, 9 * MIB), (26, 2, -512)], 0).peak_bytes == 9 * MIB
