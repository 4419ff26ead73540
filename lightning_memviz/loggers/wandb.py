"""This adapter gives Weights & Biases tables and an HTML panel.

A row of ours would advance the run's step, and W&B drops what the user then logs at an earlier one. So we end no row.
"""

import io
from typing import Any

from lightning_memviz.loggers.delivery import MAX_ROWS, Delivery

_STEP = "memory/step"
_defined: dict[str, set[str]] = {}  # the keys that have that axis, by run


def deliver(logger: Any, delivery: Delivery) -> None:
    import wandb

    media: dict[str, Any] = {"memory/report": wandb.Html(io.StringIO(delivery.outputs.page), inject=False)}
    for name, table in delivery.outputs.abridged(MAX_ROWS).items():
        rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()  # it refuses pd.NA
        media[f"memory/{name}"] = wandb.Table(columns=list(table.columns), data=rows)
    _add_to_the_open_row(logger, media)


def log_scalars(logger: Any, values: dict[str, float], step: int) -> None:
    """Logs the values on an axis of their own. Lightning's key may be in the open row already, with another value."""
    run = logger.experiment
    defined = _defined.setdefault(run.id, set())
    for key in values.keys() - defined:
        run.define_metric(_named(logger, key), step_metric=_named(logger, _STEP), step_sync=False)
        defined.add(key)
    _add_to_the_open_row(logger, {**values, _STEP: step})


def _add_to_the_open_row(logger: Any, values: dict[str, Any]) -> None:
    named = {_named(logger, key): value for key, value in values.items()}
    logger.experiment.log(named, commit=False)
    logger.experiment.summary.update(named)  # the user may not end that row for a long time


def _named(logger: Any, key: str) -> str:
    if not logger._prefix:
        return key
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}{key}"
