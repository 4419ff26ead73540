"""Python imports this at its start, through the files in `attach/site/`, in each process under `run` or `plan`."""

import os

from lightning_memviz.attach.process import attach_as_asked

if "MEMVIZ_OVERLAY" in os.environ:
    from lightning_memviz.plan.worker import start

    start.join_the_plan()
else:
    attach_as_asked()
