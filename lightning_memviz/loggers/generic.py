"""This adapter serves any other logger, through ``log_table`` and ``log_file`` where it has them."""

import inspect
from typing import Any

from lightning_memviz.loggers.delivery import MAX_ROWS, Delivery


def deliver(logger: Any, delivery: Delivery) -> None:
    # The class is asked, because DummyLogger and its like answer to any name.
    if hasattr(type(logger), "log_table"):
        accepted = inspect.signature(logger.log_table).parameters
        for name, table in delivery.outputs.abridged(MAX_ROWS).items():
            if delivery.is_cancelled():
                return
            if "dataframe" in accepted:
                logger.log_table(f"memory/{name}", dataframe=table)
            elif "columns" in accepted and "data" in accepted:
                logger.log_table(f"memory/{name}", columns=list(table.columns), data=table.to_numpy().tolist())
            else:
                logger.log_table(f"memory/{name}", table)
    if hasattr(type(logger), "log_file"):
        with delivery.local_files() as files:
            for file in files:
                if not delivery.is_cancelled():
                    logger.log_file(str(file))
