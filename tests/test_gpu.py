"""`make test-gpu`: against CUDA's own counters. Nothing here needs a network."""

import statistics
import time
from functools import partial
from itertools import pairwise

import pytest
import setups
import torch
from helpers import MIB, Lit, Stack, data, findings, fit, held, mlp, torchrun, trainer
from lightning.pytorch import Callback
from test_diagnoses import TOO_MUCH, Failing, Keeper

from lightning_memviz import MemoryVizCallback, forecast, load

pytestmark = pytest.mark.gpu
GPU = "cuda:0"
ONE_GPU = {"accelerator": "cuda", "devices": 1}
on_gpu = partial(fit, **ONE_GPU)


class Counters(Callback):
    """The test may reset the peak, as a user would."""

    def __init__(self):
        self.peaks = []

    def on_train_batch_start(self, *args):
        torch.cuda.reset_peak_memory_stats()

    def on_train_batch_end(self, *args):
        self.peaks.append(torch.cuda.max_memory_allocated())


class Clock(Callback):
    def __init__(self):
        self.times = []

    def on_train_batch_end(self, *args):
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def steps(self):
        """Entry i is the seconds of batch i + 1."""
        return [later - earlier for earlier, later in pairwise(self.times)]


def agrees(model, loader, **options):
    counters = Counters()
    profile = on_gpu(model, loader, callbacks=[counters], **options).profile
    rows = profile.batches[profile.batches.device == GPU]
    assert list(rows.peak_bytes) == [counters.peaks[index] for index in rows.batch_idx] and len(rows) >= 2
    assert list(profile.layers.query("device == @GPU").groupby("trace").at_peak_bytes.sum()) == list(rows.peak_bytes)
    return profile


@pytest.mark.parametrize("name", ["transformer", "convolutional", "lstm", "reentrant", "accumulation", "late"])
def test_the_peak_is_max_memory_allocated(name):
    setup = setups.build(name)
    agrees(setup.model, setup.loader, viz=setup.viz, **setup.options)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision(precision):
    profile = agrees(Lit(Stack()), data(32, 64), precision=precision)
    assert held(profile, device=GPU, layer="net.blocks.1.act", category="activations") == 16 * 32 * 256 * 2


def test_a_fused_optimizer_has_no_scratch():
    profile = agrees(Lit(mlp(2048, 2048), partial(torch.optim.Adam, fused=True)), data(2048))
    assert held(profile, device=GPU, tensor="weight.exp_avg") == 16 * MIB
    assert not findings(profile, "optimizer_temporaries")


@pytest.mark.parametrize("checkpoint", [None, "reentrant", "non_reentrant"])
def test_backwards_thread_is_attributed(checkpoint):
    profile = agrees(Lit(Stack(checkpoint=checkpoint)), data(32, 64))
    for block in range(4):
        scratch = held(profile, device=GPU, layer=f"net.blocks.{block}.act", category="temporaries")
        assert 16 * 32 * 256 * 4 <= scratch <= 2 * 16 * 32 * 256 * 4


def test_blocks_are_rounded_and_the_host_is_kept_apart():
    profile = agrees(Lit(mlp(32, 7)), data())
    assert held(profile, device=GPU, category="parameters", tensor="bias") == 512
    assert held(profile, device="cpu", category="parameters") == 0
    assert held(profile, device="cpu", category="retained") >= 64 * 32 * 4


@pytest.mark.parametrize("at", [0, 5])
@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer"])
def test_a_real_out_of_memory(phase, at, monkeypatch):
    monkeypatch.setattr(torch, "empty", greedy_on_gpu(torch.empty))
    with pytest.raises(torch.OutOfMemoryError):
        on_gpu(Failing(phase, at), data(batches=8))
    (oom,) = findings(load("memviz"), "oom")
    assert oom.location == ("net.2" if phase == "forward" or (at == 0 and phase == "backward") else phase)
    assert oom.bytes == 4 * TOO_MUCH and "Fragmentation is not to blame" in oom.message


def greedy_on_gpu(empty):
    return lambda *size, **options: empty(*size, **({"device": GPU} if size == (TOO_MUCH,) else options))


def test_a_leak_and_the_counters():
    keeper = Keeper(lambda self, trainer, module, x: self.seen["features"].append(x.cuda()))
    with pytest.warns(UserWarning, match="leak"):
        profile = on_gpu(loader=data(batches=100), callbacks=[keeper]).profile
    assert [each.bytes for each in findings(profile, "leak")] == [MIB // 2]
    assert profile.history.allocated_bytes.diff().iloc[-1] == 50 * MIB // 2
    assert (profile.history.device_used_bytes > profile.history.reserved_bytes).all()


def test_no_device_memory_is_added_and_no_peak_is_reset():
    def allocations(*callbacks):
        before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        trainer(*callbacks, **ONE_GPU).fit(Lit(), data())
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    allocations()
    torch.empty(512 * MIB, dtype=torch.uint8, device=GPU)
    assert allocations(MemoryVizCallback(verbose=False)) == allocations()
    assert torch.cuda.max_memory_allocated() >= 512 * MIB


def test_the_forecasts_range_holds_the_truth():
    runs = [on_gpu(Lit(setups.encoder()), data(32, tokens=500, batch_size=size)).profile for size in (2, 4, 64)]
    low, high = forecast(*runs[:2]).peak_range(64)
    assert low <= runs[2].peak_bytes <= high


def test_fsdp_on_nccl(python, tmp_path):
    (tmp_path / "job.py").write_text("""
import torch
from helpers import *
from lightning.pytorch.strategies import FSDPStrategy
from test_gpu import Counters
counters = Counters()
options = {"strategy": FSDPStrategy(auto_wrap_policy={Block}), "devices": min(torch.cuda.device_count(), 2)}
profile = fit(Lit(Stack()), data(32, 64, batches=8), callbacks=[counters], accelerator="cuda", **options).profile
rows = profile.batches.query(f"rank == {torch.distributed.get_rank()} and device != 'cpu'")
assert list(rows.peak_bytes) == counters.peaks[:3]
""")
    world = min(torch.cuda.device_count(), 2)
    python(*torchrun(world), "job.py", env={"NCCL_SOCKET_IFNAME": "lo"})
    rows = load("memviz").layers.query("trace == 2 and layer == 'net.blocks.1.up' and category == 'parameters'")
    assert rows.max_bytes.sum() == pytest.approx((64 * 256 + 256) * 4, abs=512 * world)


def test_overhead_is_reported(capsys):
    """It prints the ratio for docs/benchmarks.md. A test has no speed target."""

    clock, callback = Clock(), MemoryVizCallback(trace_steps=0, trace_every_n_steps=2, verbose=False)
    trainer(callback, clock, **ONE_GPU).fit(Lit(Stack(12, 1024, 4096)), data(512, 1024, batches=30))
    steps = clock.steps()[5:]
    with capsys.disabled():
        print(f"\ntraced / plain batch: {statistics.median(steps[::2]) / statistics.median(steps[1::2]):.2f}x")
    assert list(callback.profile.batches.query("device == @GPU").step) == list(range(2, 30, 2))


def test_what_outlasts_the_first_trace_is_reported(python, capsys):
    """torch's profiler loads CUPTI for good. That takes a new process to see, and a model of many small kernels."""
    script = """
import statistics
from helpers import *
from test_gpu import Clock, on_gpu
clock, viz = Clock(), {"trace_steps": 0, "trace_every_n_steps": 300, "log_every_n_steps": 100}
on_gpu(Lit(Stack(24)), data(64, batches=500), callbacks=[clock], viz=viz)
print(statistics.median(clock.steps()[320:]) / statistics.median(clock.steps()[100:290]))
"""
    ratio = float(python("-c", script).stdout)
    profile = load("memviz")
    outside = (profile.history.device_used_bytes - profile.history.reserved_bytes).tolist()
    with capsys.disabled():
        print(f"\nafter / before the first trace: {ratio:.3f}x; {outside[-1] - outside[1]:+,} bytes on the device")
    assert list(profile.batches.query("device == @GPU").step) == [300]
