"""What the profiler session asks of torch."""

import json
from pathlib import Path

import torch

from lightning_memviz.capture import torch_private
from lightning_memviz.events import Allocations


def host_sizes(result):
    torch_private.read_host_events(result, events := Allocations())
    return events.size


def test_kineto_is_not_prepared_for_the_cpu():
    """That set of activities includes the CUDA runtime's calls. Kineto's own trace shows which set it had."""
    torch_private.start_profiler()
    torch.empty(1234, dtype=torch.uint8)
    result = torch_private.stop_profiler()
    result.save("trace.json")
    assert host_sizes(result) == [1234, -1234]
    assert "[memory]" not in {event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}


def test_allocations_inside_spans_that_are_no_operators_are_read():
    """Here those are Python's calls."""

    def allocate():
        torch.empty(1234, dtype=torch.uint8)

    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, with_stack=True
    ) as profiler:
        allocate()
    assert sorted(host_sizes(profiler.profiler.kineto_results)) == [-1234, 1234]
