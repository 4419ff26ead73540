"""This module says what delivery needs to know of the training framework."""

from collections.abc import Sequence
from typing import Any, Protocol


class FrontEnd(Protocol):
    """This is the part of a training adapter that says where the results go."""

    def default_folder(self) -> str: ...

    def loggers(self) -> Sequence[Any]: ...

    def logger_step(self) -> int: ...

    def broadcast(self, message: list[str]) -> list[str]: ...

    def key_value_store(self) -> Any: ...
