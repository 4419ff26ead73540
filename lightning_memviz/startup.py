"""Python imports this at its start, through the files in `attach/site/`, in each process under `run` or `plan`."""

import os

from lightning_memviz.attach.process import attach_as_asked

if "MEMVIZ_OVERLAY" in os.environ:
    from lightning_memviz.plan.network import clients

    clients.let_reads_through()
attach_as_asked()
