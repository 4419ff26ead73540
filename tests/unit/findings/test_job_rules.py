"""The rules about the allocator, the ranks and a failure, on tables that are written out."""

import pytest
from helpers import MIB
from helpers.tables import Row, capture_of, job_of, table

from lightning_memviz.findings import diagnose, out_of_memory
from lightning_memviz.model.events import FailureState, ScannedMemory, StorageSlice
from lightning_memviz.model.failure import FailedAllocation
from lightning_memviz.model.findings import Finding, GraphLeak
from lightning_memviz.model.gaps import Gap, GapKind
from lightning_memviz.model.job import DamagedFile, Job
from lightning_memviz.model.labels import PARAMETERS
from lightning_memviz.report.sentences import messages

GPU = "cuda:0"


def found(job):
    return [(each.code, each.rank, each.location, each.bytes and each.bytes / MIB) for each in diagnose(job)]


@pytest.mark.parametrize(
    ("reserved", "pool", "gap"),
    [
        ([(100, 900), (900, 900)], 0, 500),
        ([(100, 900), (900, 900)], 200, 300),
        ([(100, 900), (900, 450)], 0, None),  # it did not last
        ([(900, 900), (900, 900)], 0, None),  # it is from before the run
        ([(100, 527), (527, 527)], 0, None),
    ],
)
def test_fragmentation_is_a_large_gap_that_lasts(reserved, pool, gap):
    steps = (table("forward forward", Row(400, "activations", 1), device=GPU, reserved=each) for each in reserved)
    expected = [("fragmentation", 0, GPU, gap)] if gap else []
    assert found(job_of(*steps, private_pool_bytes=pool * MIB)) == expected


def ranks(*kept):
    steps = (table("forward", Row(100, "parameters"), Row(size, "retained", tensor="results")) for size in kept)
    return [capture_of(each, rank=rank, world_size=len(kept)) for rank, each in enumerate(steps)]


def test_the_worst_rank_is_set_against_the_median():
    job = Job(ranks(10, 90, 20))
    assert found(job) == [("rank_imbalance", 1, "rank 1", 90 - 20)]
    assert "in retained, most of all in results (+70.0 MiB). Look for tensors" in messages(job)[0].text
    assert found(Job(ranks(10, 33, 20))) == []  # under a tenth of its peak


def test_ranks_that_are_damaged_absent_or_behind_are_told_apart():
    captures = ranks(*[10] * 6)
    captures[1].finished = False
    job = Job(captures[:3], [DamagedFile(3, "It is cut short.")])
    assert [each.text for each in messages(job)] == [
        "A file of rank 3 was left out. It is cut short.",
        "No capture came from ranks 4-5.",
        "Only an earlier capture came from rank 1.",
    ]
    assert found(Job(captures[:1], whole=False)) == []


@pytest.mark.parametrize("units", [[""], ["", "blocks.0"]])
def test_one_fsdp_unit_gathers_the_whole_model(units):
    shards = [Row(10, "parameters", layer=f"blocks.{n}", tensor="weight", unsharded_mib=20) for n in range(8)]
    job = job_of(table("forward forward", *shards, Row(160, "communication", 1)), world_size=2, fsdp_units=units)
    assert found(job) == [("fsdp_single_unit", 0, "", 160)] * (len(units) == 1)
    assert len(units) > 1 or f"save about {160 - 2 * 20}.0 MiB" in messages(job)[0].text


def failure_with(asked=700, free=500, unused=300, capture=None, batch=None, **where):
    scanned = ScannedMemory([[StorageSlice("net", PARAMETERS, "weight", 100 * MIB)]], 130 * MIB)
    state = FailureState(FailedAllocation(GPU, asked * MIB, free * MIB, **where), scanned, unused and unused * MIB)
    return out_of_memory.of_live_run(capture or capture_of(), state, batch)


@pytest.mark.parametrize(("asked", "unused", "is_to_blame"), [(800, 300, True), (801, 300, False), (400, 0, False)])
def test_fragmentation_is_to_blame_if_idle_memory_would_have_been_enough(asked, unused, is_to_blame):
    assert failure_with(asked, 500, unused).idle.is_to_blame == is_to_blame


def test_what_a_scan_did_not_find_of_the_allocators_total_is_other():
    held = failure_with().held
    assert (held.traced, held.categories) == (False, [("parameters", 100 * MIB), ("other", 30 * MIB)])


@pytest.mark.parametrize(
    ("on_the_stack", "expected"),
    [({"phase": "backward"}, ("backward", "b")), ({"phase": "forward", "layer": "a"}, ("forward", "a"))],
)
def test_a_trace_tells_where_backward_was_and_what_it_held(on_the_stack, expected):
    step = table("forward:a backward:b other", Row(40, "activations", 0, 2, "a"), device=GPU, failed_at=1)
    capture = capture_of(table("forward", Row(25, "parameters"), device=GPU), step)
    trace = capture.traces[1]
    trace.complete = False
    failure = failure_with(capture=capture, batch=out_of_memory.FailedBatch(trace.position, trace), **on_the_stack)
    assert (failure.allocation.phase, failure.allocation.layer) == expected
    assert (failure.held.traced, failure.held.layers) == (True, [("a", 40 * MIB)])
    assert (failure.last_trace.position.step, failure.last_trace.size) == (0, 25 * MIB)


def test_a_failure_comes_first_then_what_grows_and_what_was_not_measured_last():
    captures = ranks(10, 90)
    captures[0].note_gap(Gap(GapKind.MISSED_LINES))
    captures[1].findings = [Finding("leak", 1, "total", None, GraphLeak("total", "train"))]
    captures[1].failures = [failure_with(asked=1)]
    assert [code for code, *_ in found(Job(captures))] == ["oom", "leak", "rank_imbalance", "not_measured"]
