"""torch.profiler's Chrome traces: a recorded one from a V100, and fresh ones."""

import gzip
import json
from pathlib import Path

import pytest
import torch
from helpers import Lit, data, findings, held, mlp, trainer
from lightning.pytorch.profilers import PyTorchProfiler

from lightning_memviz import load
from lightning_memviz.cli import main
from lightning_memviz.model.labels import OTHER


@pytest.fixture
def v100_trace(recorded):
    return recorded("v100_ddp_rank1.pt.trace.json.gz")


def test_the_v100_trace(v100_trace):
    profile = load(v100_trace)
    rows = profile.batches.query("device == 'cuda:1'")
    assert list(rows.step) == [2, 3, 4, 5, 6] and set(rows["rank"]) == {1}
    assert list(rows.peak_bytes) == [6_629_508_096] * 5
    assert list(rows.peak_reserved_bytes) == [12_782_141_440] * 5
    assert rows.start_bytes.iloc[0] == 4_096_614_400
    assert set(rows.peak_phase) == {"backward"} and set(profile.batches.device) == {"cuda:1", "cpu"}
    assert list(profile.layers.query("device == 'cuda:1'").groupby("trace").at_peak_bytes.sum()) == list(
        rows.peak_bytes
    )
    assert "6.17 GiB on cuda:1 (19% of the device)" in profile.summary()
    assert findings(profile, "not_measured")


def test_the_block_table_follows_the_allocators_total_at_every_recorded_event(v100_trace):
    from lightning_memviz.model.view import TableView

    events = json.loads(gzip.decompress(v100_trace.read_bytes()))["traceEvents"]
    memory = sorted((e for e in events if e["name"] == "[memory]" and e["args"]["Device Type"]), key=lambda e: e["ts"])
    batches = [batch for batch in load(v100_trace)._job.batches if batch.table.device == "cuda:1"]
    levels = [int(level) for batch in batches for level in TableView(batch.table).totals[1:]]
    assert len(levels) == 26_770 and levels == [event["args"]["Total Allocated"] for event in memory]

    # The totals alone would also hold for a replay that lost every block, as the rest is padded with `other`.
    for batch in batches:
        view = TableView(batch.table)
        step, memory = [event["args"] for event in memory[: view.event_count - 1]], memory[view.event_count - 1 :]
        frees, expected = {}, []
        for index in range(len(step), 0, -1):
            event = step[index - 1]
            if event["Bytes"] < 0:
                frees[event["Addr"]] = index
            elif event["Addr"] in frees:
                expected.append((event["Bytes"], index, frees.pop(event["Addr"])))
        found = {
            *zip(
                *(
                    each[view.blocks.category != OTHER].tolist()
                    for each in (view.blocks.size, view.blocks.allocated_at, view.blocks.freed_at)
                ),
                strict=True,
            )
        }
        assert len(expected) > 2000 and found == set(expected)


def record(path, **options):
    model = mlp(256, 512, 8)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
    with torch.profiler.profile(schedule=schedule, **options) as profiler:
        for _ in range(3):
            model(torch.randn(64, 256)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()
    profiler.export_chrome_trace(path)


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_layers_and_phases_from_stacks(name):
    record(name, profile_memory=True, with_stack=True)
    profile = load(name)
    assert list(profile.batches.step) == [1, 2]
    assert held(profile, layer="Sequential_0.ReLU_0", category="activations") == 64 * 512 * 4
    assert held(profile, layer="Sequential_0.Linear_0", category="temporaries") >= 512 * 256 * 4  # its gradient
    phases = profile.timeline.query("trace == 1 and phase != 'other'").phase
    assert list(phases[phases != phases.shift()]) == ["forward", "backward", "optimizer"]
    assert main(["report", name]) == 0 and Path(f"{name}.html").exists()


def test_the_users_names_from_lightnings_profiler():
    trainer(profiler=PyTorchProfiler(".", "p", profile_memory=True)).fit(Lit(), data(batches=8))
    (path,) = Path().glob("*.pt.trace.json")
    profile = load(path)
    assert held(profile, trace=0, layer="net.1", category="activations") == 16 * 64 * 4
    assert {"forward", "backward", "optimizer"} <= set(profile.timeline.phase)


def test_a_trace_without_memory_says_so(capsys):
    record("trace.json")
    assert main(["summary", "trace.json"]) == 2
    assert "profile_memory=True" in capsys.readouterr().err
