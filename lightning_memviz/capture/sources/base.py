"""The interface of an event source."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch

from lightning_memviz.capture.clock import Clock
from lightning_memviz.capture.torch_private import SUPPORTED
from lightning_memviz.guard import raise_if_from_a_signal
from lightning_memviz.model.events import MAX_EVENTS, DeviceEvents


class NotRecorded(Exception):
    """The allocator's events of this batch could not be recorded. The message says why."""


class Unsupported(NotRecorded):
    """They cannot be recorded later in this run either."""


class EventSource(ABC):
    """Records one batch. ``start``, ``check`` and ``read`` raise ``NotRecorded`` when they cannot."""

    clock: Clock  # converts our own time marks to the time of the events, once stopped

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def check(self, expected_events: int) -> None:
        """Keep our memory bounded in a long batch. It is called often, on the training thread and outside backward."""

    @abstractmethod
    def stop(self) -> None:
        """Leave the process as it was before. It may be called at any point, and again."""

    @abstractmethod
    def read(self) -> dict[str, DeviceEvents]:
        """Stop, and give the events of each device that was measured."""


def require_few_enough(events: int) -> None:
    if events > MAX_EVENTS:
        raise NotRecorded(f"a batch was too long to trace: it passed the limit of {MAX_EVENTS:,} events")


@contextlib.contextmanager
def private_api() -> Iterator[None]:
    """Turns the failure of a private call of torch's into ``Unsupported``."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise_if_from_a_signal(error)
        raise Unsupported(
            f"torch {torch.__version__} did not work as expected ({error!r}); torch {SUPPORTED} are supported"
        ) from error
