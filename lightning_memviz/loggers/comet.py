"""This adapter gives Comet tables, and the page as an asset. ``log_html`` shares one tab with the user's own HTML.

No call gives a step, since that would become the step of all that the user logs next.
"""

from typing import Any

from lightning_memviz.loggers.delivery import MAX_ROWS, Delivery
from lightning_memviz.report.outputs import as_plain_text


def log_scalars(logger: Any, values: dict[str, float], step: int) -> None:
    experiment = logger.experiment
    users_step = experiment.curr_step
    experiment.curr_step = step
    try:
        logger.log_metrics(values)
    finally:
        experiment.curr_step = users_step


def deliver(logger: Any, delivery: Delivery) -> None:
    for name, table in delivery.outputs.abridged(MAX_ROWS).items():
        logger.experiment.log_table(f"{delivery.name}-{name}.csv", as_plain_text(table), index=False)
    logger.experiment.log_asset_data(delivery.outputs.page, name=f"{delivery.name}-report.html", overwrite=True)
