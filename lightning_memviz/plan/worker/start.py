"""What each Python process of a plan does first."""

import sys

from lightning_memviz.plan.protocol import RUN_FOLDER, SERVER_MODULE, scratch_folder
from lightning_memviz.plan.worker import isolation


def join_the_plan() -> None:
    isolation.before_any_import()
    is_the_server = sys.orig_argv[1:3] == ["-m", SERVER_MODULE]  # its forks attach themselves
    if not is_the_server and (scratch_folder() / RUN_FOLDER).exists():
        from lightning_memviz.plan.worker.attachment import attach

        attach()
