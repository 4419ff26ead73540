"""CSVLogger: our files beside its own."""

from typing import Any

from lightning_memviz.loggers.delivery import Delivery
from lightning_memviz.store.files import FsPath
from lightning_memviz.store.folder import claim


def deliver(logger: Any, delivery: Delivery) -> None:
    beside = FsPath.of(logger.log_dir)
    if delivery.folder and not f"{delivery.folder}/".startswith(f"{beside}/"):
        delivery.outputs.write(claim(beside / "memviz", delivery.outputs.job.captures[0].run_id, 0).folder)
