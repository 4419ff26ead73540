"""Comet: tables, and the page as an asset. ``log_html`` shares one tab with the user's own HTML."""

from typing import Any

from lightning_memviz.loggers.delivery import MAX_ROWS, Delivery
from lightning_memviz.report.outputs import without_formulas


def deliver(logger: Any, delivery: Delivery) -> None:
    for name, table in delivery.outputs.abridged(MAX_ROWS).items():
        logger.experiment.log_table(f"{delivery.name}-{name}.csv", without_formulas(table), index=False)
    page = delivery.outputs.page
    logger.experiment.log_asset_data(page, name=f"{delivery.name}-report.html", overwrite=True, step=delivery.step)
