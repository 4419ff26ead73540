"""Hugging Face's Accelerate. Its loop is the script's own."""

import sys

from typing_extensions import override

from lightning_memviz.frameworks.base import Framework


class Accelerate(Framework):
    name = "accelerate"

    @override
    def drives_the_loop(self) -> bool:
        state = sys.modules.get("accelerate.state")
        return state is not None and bool(state.is_initialized())
