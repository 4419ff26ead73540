"""This adapter puts our files beside those of a CSVLogger."""

from typing import Any

from lightning_memviz.loggers.delivery import Delivery
from lightning_memviz.store.files import FsPath
from lightning_memviz.store.folder import claim


def deliver(logger: Any, delivery: Delivery) -> None:
    beside = FsPath.of(logger.log_dir)
    if not delivery.folder:
        return
    is_there_already = f"{delivery.folder}/".startswith(f"{beside}/")
    if is_there_already:
        return
    run_id = delivery.outputs.job.captures[0].run_id
    claimed = claim(beside / "memviz", run_id, 0)
    delivery.outputs.write(claimed.folder)
