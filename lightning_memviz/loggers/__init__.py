"""Each logger has an adapter, which gives it the tables and the page in its own form."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_memviz.loggers.delivery import Delivery

TENSORBOARD_PLUGIN = "memviz"
TENSORBOARD_TAG = "memory/report"

# By class name, which is the same in lightning.pytorch and pytorch_lightning and needs no import.
_ADAPTERS = {
    "TensorBoardLogger": "tensorboard",
    "CSVLogger": "csv",
    "MLFlowLogger": "mlflow",
    "WandbLogger": "wandb",
    "CometLogger": "comet",
}


def has_adapter(logger: Any) -> bool:
    """Tells whether the logger has an adapter of its own, whose calls are safe beside the training thread's."""
    return _adapter_name(logger) != "generic"


def prepare(logger: Any) -> None:
    """Imports the adapter, and has the logger connect."""
    import_module(f"{__name__}.{_adapter_name(logger)}")
    if _adapter_name(logger) not in ("generic", "csv"):
        _ = logger.experiment


def log_scalars(logger: Any, values: dict[str, float], step: int) -> None:
    """Logs the values at that step.

    An adapter has its own way where ``log_metrics`` would move a step that the user's rows depend on.
    """
    name = _adapter_name(logger)
    if name in ("wandb", "comet"):
        import_module(f"{__name__}.{name}").log_scalars(logger, values, step)
    else:
        logger.log_metrics(values, step=step)


def deliver(logger: Any, delivery: "Delivery") -> None:
    import_module(f"{__name__}.{_adapter_name(logger)}").deliver(logger, delivery)


def _adapter_name(logger: Any) -> str:
    for kind in type(logger).__mro__:
        if kind.__name__ in _ADAPTERS:
            return _ADAPTERS[kind.__name__]
    return "generic"
