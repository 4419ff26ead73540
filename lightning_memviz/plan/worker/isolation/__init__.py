"""Keeps a plan's made-up results in, where the overlay cannot do that from outside."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from lightning_memviz import patching
from lightning_memviz.plan.network import clients
from lightning_memviz.plan.protocol import scratch_folder
from lightning_memviz.plan.worker.isolation import trackers

SAFETENSORS_FILE = patching.Target("safetensors", "serialize_file", "keep its writes within a plan's view")


def before_any_import() -> None:
    scratch = scratch_folder()
    clients.let_reads_through()
    trackers.disable(scratch)
    _avoid_direct_system_calls(scratch)


def _avoid_direct_system_calls(scratch: Path) -> None:
    """Rust's temporary files do not go through the C library, so Landlock would refuse these two common writers."""
    os.environ["HF_HUB_DISABLE_XET"] = "1"

    def write_and_move(write: patching.Function, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            draft = os.path.join(folder, "draft")
            write(tensors, draft, *args, **kwargs)
            shutil.move(draft, filename)

    patching.wrap(SAFETENSORS_FILE, write_and_move)
