"""Imports what every run needs. Then each fork runs the script, until it has taken the planned steps."""

import faulthandler
import gc
import os
import random
import runpy
import sys
from pathlib import Path

from lightning_memviz.plan.network import clients
from lightning_memviz.plan.protocol import HEARTBEAT_FILE, STACK_FILE, Request, stack_signal
from lightning_memviz.plan.worker import device, server, trackers


def main(shared: Path, answers: int) -> None:
    clients.let_reads_through()
    trackers.disable(shared)  # before anything can import one
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an early `is_available` would leave no fork a device
    gc.disable()  # collections would take a sixth of the time of the imports

    import numpy as np
    import torch

    from lightning_memviz.plan.worker import saving

    saving.avoid_direct_system_calls(shared)  # before Lightning imports Hugging Face's libraries

    from lightning_memviz.plan.worker import deepspeed, loggers, trainer, transformers
    from lightning_memviz.plan.worker.attachment import PlanAttachment
    from lightning_memviz.plan.worker.changes import arguments
    from lightning_memviz.plan.worker.ending import Ending
    from lightning_memviz.plan.worker.torch_private import collectives, emulation, launchers

    emulation.count_devices_without_nvml()
    gc.freeze()
    scratch = server.fork_for_each_run(answers)
    request = Request.load(scratch)
    device.claim()
    ending = Ending(scratch, request)
    emulation.initialize_without_values()
    collectives.connect_to_nobody(ending.set_world_size)
    launchers.be_rank_zero(request.gpus)
    deepspeed.emulate()
    transformers.take_over(ending)
    arguments.apply(request.changes, ending.result.script)
    loggers.silence(scratch)
    saving.skip_large_data()
    saving.list_torchs_downloads(shared)
    (attachment := PlanAttachment(scratch / "memviz", ending)).install()
    trainer.take_over(scratch, ending, attachment.callback)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    gc.enable()
    faulthandler.register(stack_signal(), (scratch / STACK_FILE).open("w"))
    (scratch / HEARTBEAT_FILE).touch()
    try:
        _run_script(request)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            attachment.loop.finish(error)
    attachment.loop.finish()


def _run_script(request: Request) -> None:
    sys.argv = [request.target, *request.arguments]
    if request.is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(request.target, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(request.target)))
        runpy.run_path(os.path.abspath(request.target), run_name="__main__")


if __name__ == "__main__":
    del sys.path[0]  # the working folder, which `-m` put there
    main(Path(sys.argv[1]), int(sys.argv[2]))
