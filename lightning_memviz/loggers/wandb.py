"""Weights & Biases: tables and an HTML panel."""

import io
from typing import Any

from lightning_memviz.loggers.delivery import MAX_ROWS, Delivery


def deliver(logger: Any, delivery: Delivery) -> None:
    import wandb

    media: dict[str, Any] = {"memory/report": wandb.Html(io.StringIO(delivery.outputs.page), inject=False)}
    for name, table in delivery.outputs.abridged(MAX_ROWS).items():
        rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()  # it refuses pd.NA
        media[f"memory/{name}"] = wandb.Table(columns=list(table.columns), data=rows)
    # Not experiment.log(step=...), which drops whatever is logged at a step below its own counter.
    logger.log_metrics(media, step=delivery.step)
