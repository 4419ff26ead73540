"""One adapter per logger, giving it the tables and the page in its own form."""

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


def deliver(logger: Any, delivery: "Delivery") -> None:
    names = (_ADAPTERS.get(kind.__name__) for kind in type(logger).__mro__)
    import_module(f"{__name__}.{next(filter(None, names), 'generic')}").deliver(logger, delivery)
