"""What a batch costs with each tool, as a ratio to the same batch with an empty callback."""

import statistics
import sys
import time
from functools import partial

import torch
import workloads
from helpers.training import trainer
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from peers import MemTrackerPeer, ProfilerPeer

from lightning_memviz import MemoryVizCallback
from lightning_memviz.capture.collector import collector_paused
from lightning_memviz.capture.scan.scanner import TensorScanner
from lightning_memviz.capture.sources.cpu_profiler import CpuProfiler
from lightning_memviz.capture.torch_private.allocator import start_history, stop_history, take_snapshot
from lightning_memviz.capture.tracer import Tracer
from lightning_memviz.frameworks.lightning.adapter import LightningAdapter
from lightning_memviz.model.labels import IN_OPTIMIZER


class Switch(Callback):
    """Swaps the tool for an empty callback and back, every `block` batches of one run, so both meet the same noise.

    It is first in the list, and times from one batch's start to the next's: every callback's work is in.
    """

    def __init__(self, tool, skip, block):
        self.pair, self.skip, self.block = (tool, Callback()), skip, block
        self.starts = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx >= self.skip and not (batch_idx - self.skip) % self.block:
            if module.device.type == "cuda":
                torch.cuda.synchronize()
            trainer.callbacks[1] = self.pair[len(self.starts) % 2]
            self.starts.append(time.perf_counter())

    def seconds_a_batch(self):
        blocks = [later - earlier for earlier, later in zip(self.starts, self.starts[1:], strict=False)]
        return [statistics.mean(blocks[turn::2]) / self.block for turn in (0, 1)]


class EventsAlone(Callback):
    """The floor: torch records the events and hands them to Python, and nothing is made of them."""

    def on_train_batch_start(self, trainer, module, *args):
        if module.device.type == "cuda":
            start_history(10**6)
        else:
            self.session = CpuProfiler()
            self.session.start()

    def on_train_batch_end(self, trainer, module, *args):
        with collector_paused():
            if module.device.type == "cuda":
                take_snapshot()
                stop_history()
            else:
                self.session.read()
                del self.session


class RecordingAlone(Callback):
    """All that must happen while the batch runs: its events, layers, lines, graph and scans. Nothing is replayed."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        with collector_paused():
            self.tracer = Tracer(TensorScanner(LightningAdapter(trainer)), None, lambda function: function)
            self.tracer.start(batch)

    def on_before_optimizer_step(self, *args):
        self.tracer.change_phase(IN_OPTIMIZER)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        with collector_paused():
            vars(self).pop("tracer").stop(batch, outputs, complete=True)


def measure(name, tool, workload, *, runs, turns, block=1, skip=1, **options):
    found = []
    for _ in range(runs):
        switch = Switch(callback := tool(), skip, block)
        trainer(switch, callback, logger=CSVLogger("logs"), **options).fit(*workload(skip + 2 * turns * block + 1))
        found.append(switch.seconds_a_batch())
    ratios = [with_tool / plain for with_tool, plain in found]
    plain = statistics.median(plain for _, plain in found) * 1000
    spread = f"{min(ratios):.3f} to {max(ratios):.3f} in {runs} runs" if runs > 1 else "one run"
    print(f"  {name:<20}{statistics.median(ratios):8.3f}x  ({spread}; a plain batch takes {plain:.2f} ms)", flush=True)


def main():
    with_peers = "--alone" not in sys.argv
    tracing = partial(MemoryVizCallback, trace_steps=10**6, verbose=False)
    monitor = partial(DeviceStatsMonitor, cpu_stats=True)
    for title, workload, turns, peer_turns in (
        ("Traced batch, small Llama (target 1.12x)", workloads.small_llama, 8, 4),
        ("Traced batch, 750 tiny modules (target 4.5x)", workloads.tiny_modules, 15, 1),
    ):
        print(f"\n{title}")
        measure("lightning_memviz", tracing, workload, runs=5, turns=turns)
        measure("recording alone", RecordingAlone, workload, runs=3, turns=turns)
        measure("torch's events alone", EventsAlone, workload, runs=3, turns=turns)
        if with_peers:
            measure("MemTracker", MemTrackerPeer, workload, runs=1, turns=peer_turns)
            measure("torch.profiler", ProfilerPeer, workload, runs=1, turns=peer_turns)
            measure("DeviceStatsMonitor", monitor, workload, runs=3, turns=turns)

    print("\nUntraced batch, a step of about 10 ms, default arguments (target 1.01x)")
    untraced = partial(measure, workload=workloads.ten_milliseconds, turns=40, block=5, skip=4)
    untraced("lightning_memviz", partial(MemoryVizCallback, verbose=False), runs=15)
    if with_peers:
        untraced("DeviceStatsMonitor", monitor, runs=5)
        untraced("an empty callback", Callback, runs=5)
