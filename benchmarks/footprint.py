"""All that the callback adds to a distilgpt2 run, and how long the package takes to start."""

import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

from stopwatch import stopwatch


def run_distilgpt2(with_callback):
    import lightning as L
    import psutil
    from distilgpt2 import QUIET, FineTuner, sums

    model, loader = FineTuner(), sums()
    callbacks, timing = [], contextlib.nullcontext([])
    started = time.perf_counter()
    if with_callback:
        from lightning_memviz import MemoryVizCallback

        callbacks, timing = [MemoryVizCallback(verbose=False)], stopwatch(MemoryVizCallback)
    importing = time.perf_counter() - started
    trainer = L.Trainer(callbacks=callbacks, accelerator="cpu", max_epochs=1, **QUIET)
    with timing as spent:
        trainer.fit(model, loader)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([importing + sum(spent), peak, psutil.Process().memory_info().rss / 2**20]))


def seconds(*command):
    def once():
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(9))


def main():
    # glibc then returns each large block when it is freed, so that resident memory is repeatable.
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "131072"}
    plain, ours = (
        json.loads(subprocess.run([sys.executable, __file__, flag], env=env, check=True, capture_output=True).stdout)
        for flag in ("--plain", "--ours")
    )
    print("\ndistilgpt2, five steps, default arguments, imports and both reports included")
    print(f"  our time {ours[0]:.2f} s (target 3 s)")
    print(f"  host memory {ours[1] - plain[1]:+.0f} MiB at the peak, {ours[2] - plain[2]:+.0f} at the end (target 100)")
    print("\nStart-up, with the interpreter's (target 0.3 s)")
    print(f"  import lightning_memviz  {seconds(sys.executable, '-c', 'import lightning_memviz'):.3f} s")
    print(f"  lightning-memviz --help  {seconds(Path(sys.executable).with_name('lightning-memviz'), '--help'):.3f} s")


if __name__ == "__main__":
    run_distilgpt2(sys.argv[1] == "--ours")
