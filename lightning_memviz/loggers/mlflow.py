"""This adapter gives MLflow artifacts. Its ``log_table`` appends to what was logged before, so the tables go as CSV."""

from typing import Any

from lightning_memviz.loggers.delivery import Delivery


def deliver(logger: Any, delivery: Delivery) -> None:
    with delivery.local_files() as files:
        for file in files:
            logger.experiment.log_artifact(logger.run_id, str(file), delivery.name)
