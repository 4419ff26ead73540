"""Runs a script with Python's collector off, and writes down what it came to: `observed.py SCRIPT RESULT_FILE`.

Under `run`'s variables it attaches first, as a new interpreter would at its start. A forked one has not.
"""

import gc
import hashlib
import json
import os
import random
import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import torch
from oracle import Oracle
from torch.optim.optimizer import register_optimizer_step_post_hook


def note_weights(optimizer, *_):
    """The stand-in computes no values. There, the updates and the random state stand for them."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            values = torch.cuda.get_rng_state() if "STANDIN_DEVICES" in os.environ else weight.detach().cpu()
            weights.update(values.numpy().tobytes())


script, result_file = sys.argv[1:]
if "MEASURED_INTO" in os.environ:
    from lightning_memviz.attach.process import attach_as_asked

    attach_as_asked()
process, weights = os.getpid(), hashlib.sha256()
register_optimizer_step_post_hook(note_weights)
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(0)
oracle = None if torch.cuda.is_available() else Oracle()
gc.disable()
sys.path.insert(0, os.path.dirname(script))
try:
    runpy.run_path(script, run_name="__main__")
finally:
    if os.getpid() == process:
        peak = oracle.peak() if oracle else torch.cuda.max_memory_allocated()
        threads = sorted(thread.name for thread in threading.enumerate())
        Path(result_file).write_text(json.dumps({"weights": weights.hexdigest(), "peak": peak, "threads": threads}))
