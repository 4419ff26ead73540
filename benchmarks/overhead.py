"""What a batch costs with each tool, as a ratio to the same batch with an empty callback."""

import statistics
import sys
import time
from functools import partial

import workloads
from helpers import trainer
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from peers import MemTrackerPeer, ProfilerPeer

from lightning_memviz import MemoryVizCallback

tracing = partial(MemoryVizCallback, trace_steps=10**6, verbose=False)
watching = partial(MemoryVizCallback, verbose=False)


class Clock(Callback):
    """First in the list, it times all from one batch's start to the next's, so every callback's work is in."""

    def __init__(self):
        self.starts = []

    def on_train_batch_start(self, *args):
        self.starts.append(time.perf_counter())


def seconds_a_batch(workload, tool, skip, count, **options):
    clock = Clock()
    trainer(clock, tool(), logger=CSVLogger("logs"), **options).fit(*workload(skip + count + 1))
    return (clock.starts[-1] - clock.starts[skip]) / count


def compare(title, workload, tools, skip, count):
    """Each run of a tool lies between two plain ones. `tools` gives each tool with its number of runs."""
    print(f"\n{title}")
    for name, (tool, runs) in tools.items():
        plain, ratios = [seconds_a_batch(workload, Callback, skip, count)], []
        for _ in range(runs):
            timed = seconds_a_batch(workload, tool, skip, count if runs > 1 else min(count, 2))
            plain.append(seconds_a_batch(workload, Callback, skip, count))
            ratios.append(timed / statistics.mean(plain[-2:]))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {runs} runs"
        step = statistics.median(plain) * 1000
        print(
            f"  {name:<20}{statistics.median(ratios):8.3f}x  ({spread}; a plain batch takes {step:.2f} ms)", flush=True
        )


def main():
    with_peers = "--alone" not in sys.argv

    def tools(ours, runs, **peers):
        return {"lightning_memviz": (ours, runs), **(peers if with_peers else {})}

    stats = {"DeviceStatsMonitor": (partial(DeviceStatsMonitor, cpu_stats=True), 3)}
    for title, workload, runs, count, peer_runs in (
        ("Traced batch, small Llama (target 1.10x)", workloads.small_llama, 11, 4, 3),
        ("Traced batch, 750 tiny modules (target 6x, then towards 3x)", workloads.tiny_modules, 11, 15, 1),
    ):
        peers = {"MemTracker": (MemTrackerPeer, peer_runs), "torch.profiler": (ProfilerPeer, peer_runs), **stats}
        compare(title, workload, tools(tracing, runs, **peers), 1, count)
    compare("Untraced batch, two layers (target 1.03x)", workloads.two_layers, tools(watching, 31, **stats), 4, 1500)
