"""The CUDA arithmetic, on made-up events: fakes, for machines without a GPU. test_gpu.py has the real thing."""

from collections import Counter

import pytest
import torch

from lightning_memviz import Profile, forecast
from lightning_memviz.analysis import postmortem
from lightning_memviz.analysis.job import Job
from lightning_memviz.analysis.replay import replay
from lightning_memviz.capture import counters
from lightning_memviz.capture.failure import out_of_memory_in, read_failure
from lightning_memviz.capture.layers import Layers
from lightning_memviz.events import Allocations, Buckets, Kind, Recording, Sighting, Span
from lightning_memviz.records import GRADIENTS, INPUTS, PARAMETERS, Capture, Position, Trace

GPU, MIB, WORKSPACE = "cuda:0", 2**20, 8_519_680


def profile_of(events, start, *, batch_size=1, **parts):
    """Events are (time, address, size). Layer `a` runs from 10 to 50, and its backward from 60 to 80."""
    allocations, total = Allocations(), start
    for time, address, size in events:
        total += size
        if address is None:  # on a thread that is not profiled
            continue
        for column, value in (("time", time), ("address", address), ("size", size), ("total", total)):
            getattr(allocations, column).insert(0, value)  # threads' events come in any order
    spans = [Span(10, 50, Kind.MODULE, "a", 5, 6), Span(60, 80, Kind.NODE, None, 5)]
    recording = Recording(0, 100, ["a"], {GPU, "cpu"}, {GPU: allocations}, spans, **parts)
    trace = Trace(0, Position("train", 0, batch_size=batch_size), replay(recording))
    return Profile(Job([Capture("run", 0.0, traces=[trace])]))


def rows(profile, device=GPU):
    table = profile.layers[profile.layers.device == device]
    return {(row.layer, row.category): row.max_bytes for row in table.itertuples()}


def test_rounding_workspace_and_devices_kept_apart():
    weight = {1: [("a", PARAMETERS, "weight", 1000, 0)]}
    start = Sighting(0, {GPU: weight, "cpu": {1: [("", INPUTS, "", 77, 0)]}})
    end = Sighting(100, {GPU: {**weight, 4: [("a", GRADIENTS, "weight", 1000, 0)]}})
    events = [(20, 2, WORKSPACE), (30, 3, 2048), (65, 5, 512), (70, 4, 1024), (75, 5, -512), (78, 3, -2048)]
    profile = profile_of(events, 1024 + 4096, sightings=[start, end])
    assert rows(profile) == {
        ("", "other"): 4096,
        ("a", "parameters"): 1024,
        ("a", "gradients"): 1024,
        ("a", "activations"): 2048,
        ("a", "temporaries"): 512,
        ("a", "other"): WORKSPACE,
    }
    assert profile.peak_bytes == 5120 + WORKSPACE + 2048 + 512 + 1024
    assert rows(profile, "cpu") == {("", "inputs"): 77}


def test_a_block_larger_than_its_tensor_and_a_free_of_an_unknown_one():
    stale = Sighting(0, {GPU: {1: [("a", GRADIENTS, "weight", 19 * MIB + 4, 0)]}})
    profile = profile_of([(20, 9, -MIB), (55, 1, -20 * MIB)], 21 * MIB, sightings=[stale, Sighting(100, {})])
    assert rows(profile) == {("a", "gradients"): 20 * MIB, ("", "other"): MIB}
    assert profile.batches[["start_bytes", "end_bytes"]].values.tolist() == [[21 * MIB, 0]]


def test_what_an_unheard_thread_does_is_read_from_the_totals():
    events = [(20, 1, 4 * MIB), (21, None, -4 * MIB), (22, 2, 512), (23, 3, 3 * MIB), (24, 3, -3 * MIB)]
    assert profile_of([*events, (25, 2, -512)], 0).peak_bytes == 4 * MIB
    assert profile_of([*events, (25, None, 9 * MIB), (26, 2, -512)], 0).peak_bytes == 9 * MIB


def test_ddp_buckets_are_followed_through_their_rebuild():
    events = [(2, 1, -3 * MIB), (3, 2, MIB + 512), (4, 3, 2 * MIB), (20, 4, 512), (78, 4, -512), (79, 5, WORKSPACE)]
    census = [Sighting(0, {}), Sighting(100, {})]
    profile = profile_of(events, 3 * MIB, sightings=census, buckets=Buckets(GPU, 3 * MIB, True))
    assert rows(profile)["", "communication"] == 3 * MIB + 512
    assert profile.peak_bytes == 3 * MIB + 512 + WORKSPACE


def test_a_forecast_on_cuda_is_a_range_around_the_truth():
    def run(size):
        block = -(-size * 3_000_100 // 512) * 512
        return profile_of([(20, 1, block), (70, 1, -block)], WORKSPACE, batch_size=size)

    predicted = forecast(run(2), run(4))
    low, high = predicted.peak_range(64)
    assert low < run(64).peak_bytes < high and predicted.peak_bytes(64) == pytest.approx(run(64).peak_bytes, 0.001)
    assert predicted.peak_range(predicted.largest_batch(2**30))[1] <= 2**30


@pytest.mark.parametrize(("reserved", "verdict"), [(1000 * MIB, "is to blame"), (910 * MIB, "is not to blame")])
def test_post_mortem_of_cudas_message(reserved, verdict):
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of")
    wrapped = ValueError("the step failed")
    wrapped.__cause__ = error
    failure = read_failure(out_of_memory_in(wrapped), Layers(torch.nn.Identity()), torch.device(GPU))
    found = postmortem.account(failure, 0, None, "", postmortem.Held(Counter(), ""), None, (900 * MIB, reserved))
    assert found.bytes == 20 * MIB and f"on {GPU}" in found.message and f"Fragmentation {verdict}" in found.message


def test_counters_ask_nothing_of_a_device_that_is_not_in_use(monkeypatch):
    stats, asked = {}, []
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: stats)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: asked.append(device) or (60, 100))
    device = torch.device("cuda:1")
    assert counters.read_device(device) == counters.DeviceCounters() and not asked
    stats.update(
        allocated_bytes={"all": {"current": 10, "peak": 20}}, reserved_bytes={"all": {"current": 30, "peak": 30}}
    )
    assert counters.read_device(device) == (10, 30, 20, 40, 100) and asked == [device]
