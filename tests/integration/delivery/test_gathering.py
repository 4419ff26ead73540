"""Bringing ranks together, however they were launched and however they end."""

import json
from pathlib import Path

import pandas as pd
import pytest
from helpers import MIB
from helpers.jobs import rank_jobs
from helpers.processes import free_port, torchrun
from helpers.profiles import findings
from helpers.training import data, fit
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_memviz import load

JOBS = rank_jobs.__file__


def result(name="result"):
    return json.loads(Path(f"{name}.json").read_text())


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
@pytest.mark.slow
def test_launcher_gives_the_parent_every_rank(python, strategy, tmp_path):
    done = python(JOBS, "launched", strategy)
    folder = tmp_path / "logs/lightning_logs/version_0/memviz"
    assert result() == {"dirpath": str(folder), "ranks": [0, 1]}
    assert set(pd.read_csv(folder / "batches.csv")["rank"]) == {0, 1}
    assert done.stderr.count("lightning_memviz: peak") == 1


@pytest.mark.parametrize(("rank", "strategy"), [(0, "ddp"), (1, "ddp"), (1, "ddp_spawn")])
@pytest.mark.slow
def test_the_original_error_stands(python, rank, strategy):
    done = python(JOBS, "failing", "raise", rank, strategy, succeeds=False, timeout=120)
    assert 'KeyError: "the user\'s own error"' in done.stderr
    assert "lightning_memviz/" not in done.stderr
    assert load("out").batches.groupby("rank").size().to_dict() == {0: 2, 1: 2}
    assert Path("out/report.html").exists() or (rank, strategy) == (1, "ddp")  # where Lightning may kill rank 0


@pytest.mark.slow
def test_a_killed_rank_hangs_nobody(python):
    python(*torchrun(2), JOBS, "failing", "kill", 1, succeeds=False, timeout=120)
    assert list(load("out").batches.query("rank == 1").step) == [0, 1]


@pytest.mark.slow
def test_one_rank_out_of_memory(python):
    done = python(JOBS, "failing", "oom", 1, succeeds=False, timeout=120)
    assert "RuntimeError" in done.stderr and "lightning_memviz: rank 1: Out of memory" in done.stderr
    assert [(each.rank, each.bytes) for each in findings(load("out"), "oom")] == [(1, 4 * 2**42)]


@pytest.mark.slow
def test_uneven_ranks(python):
    python(JOBS, "uneven", timeout=120)
    profile = load("out")
    assert profile.batches.query("stage == 'validate'").groupby("rank").size().to_dict() == {0: 3, 1: 2}
    peaks = profile.batches.groupby("rank").peak_bytes.max()
    (imbalance,) = findings(profile, "rank_imbalance")
    assert (imbalance.rank, imbalance.bytes) == (1, peaks[1] - peaks[0])
    assert (
        "activations, most of all in net" in imbalance.message and "Its peak is in a train batch [" in imbalance.message
    )

    logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv")
    assert logged["memory/peak_mib"].iloc[-1] == pytest.approx(peaks[1] / MIB)
    assert not [key for key in logged if "rank" in key]


def test_two_nodes_with_separate_disks(python):
    """As after an elastic restart, the nodes disagree on how many restarts there have been."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    nodes = [{**shared, "NODE_RANK": rank, "TORCHELASTIC_RESTART_COUNT": rank} for rank in "01"]
    python.each(nodes, JOBS, "node", timeout=120)
    assert (result("result0")["ranks"], result("result1")["ranks"]) == ([0, 1], [1])
    whole = load("node0")
    assert whole.findings.empty
    pd.testing.assert_frame_equal(whole.layers.query("rank == 1").reset_index(drop=True), load("node1").layers)


@pytest.mark.slow
def test_a_missing_rank_is_named_and_the_rest_delivered(python):
    python(*torchrun(2), JOBS, "vanishing", timeout=120)
    assert pd.read_csv("node0/findings.csv")[["code", "rank"]].values.tolist() == [["not_measured", 1]]
    assert set(pd.read_csv("node0/batches.csv")["rank"]) == {0}


def test_advice_on_strategies(python):
    python.ranks(2, JOBS, "advice")
    (copy,) = findings(load("copy"), "ddp_bucket_copy")
    assert copy.bytes == pytest.approx(load("copy").peak_bytes - load("view").peak_bytes, rel=0.1)
    (unit,) = findings(load("one_unit"), "fsdp_single_unit")
    assert unit.bytes == 12 * (512 * 512 + 512) * 4
    assert load("view").findings.empty and load("many_units").findings.empty


def test_a_range_that_outlives_a_traced_batch_under_fsdp_does_no_harm(python):
    python.ranks(2, JOBS, "open_range", timeout=120)
    assert load("out").batches.peak_bytes.notna().all()


def test_plain_loop_on_all_ranks_or_on_one(python):
    python.ranks(2, JOBS, "plain_loop", timeout=120)
    assert set(load("all").batches["rank"]) == {0, 1}
    assert set(load("all").layers.layer) == {"", "0", "1", "2"}
    assert [each.rank for each in findings(load("alone"), "not_measured")] == [1]


def test_an_unknown_strategy_gets_totals_and_says_so():
    class Custom(SingleDeviceStrategy):
        pass

    profile = fit(loader=data(), strategy=Custom()).profile
    assert profile.peak_bytes == fit().profile.peak_bytes
    assert [each.location for each in findings(profile, "not_measured")] == ["Custom"]
