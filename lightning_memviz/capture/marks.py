"""Kept for pickles: release 0.1.0 left a hook on modules that were pickled during a traced batch."""

from typing import Any


def inert(*args: Any) -> None:
    """Those pickles refer to this function by name, so it must stay where it is."""
