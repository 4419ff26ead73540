"""Runs the user's script, as Python would."""

import faulthandler
import gc
import os
import random
import runpy
import sys
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from lightning_memviz.frameworks import FRAMEWORKS
from lightning_memviz.plan.protocol import HEARTBEAT_FILE, STACK_FILE, Request, stack_signal
from lightning_memviz.plan.worker.attachment import PlanAttachment
from lightning_memviz.plan.worker.changes import arguments
from lightning_memviz.plan.worker.isolation import saving
from lightning_memviz.plan.worker.planned_run import PlannedRun


def run(scratch: Path) -> NoReturn:
    planned = PlannedRun(scratch, Request.load(scratch))
    saving.skip_large_data()
    saving.list_torchs_downloads(scratch.parent)
    for framework in FRAMEWORKS:
        framework.prepare_plan(planned)
    arguments.apply(planned.request.changes, planned.result.script)
    attachment = PlanAttachment(planned)
    attachment.install()

    for seed in (random.seed, np.random.seed, torch.manual_seed):  # so that all runs of one command are alike
        seed(0)
    gc.enable()
    faulthandler.register(stack_signal(), (scratch / STACK_FILE).open("w"))
    (scratch / HEARTBEAT_FILE).touch()
    try:
        _run_as_main(planned.request)
    except SystemExit as exit_:
        if exit_.code:
            attachment.loop.finish(exit_)
    except BaseException as error:
        attachment.loop.finish(error)
    attachment.loop.finish()


def _run_as_main(request: Request) -> None:
    sys.argv = [request.target, *request.arguments]
    if request.is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(request.target, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(request.target)))
        runpy.run_path(os.path.abspath(request.target), run_name="__main__")
