"""Helps the overlay where it cannot tell from outside what a file is, or cannot see it being written."""

import contextlib
import functools
import io
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import wrapt

from lightning_memviz.capture.scan.scanner import storages_in
from lightning_memviz.model.units import MIB
from lightning_memviz.plan.overlay import downloads

_MAX_SAVED = 256 * MIB


def skip_large_data() -> None:
    """`torch.save` leaves out the data of large tensors on the device. It is made up, and could fill the disk."""
    save = torch.save

    @functools.wraps(save)
    def call(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        is_large = not isinstance(f, io.BytesIO) and _bytes_on_the_device(obj) > _MAX_SAVED
        with torch.serialization.skip_data() if is_large else contextlib.nullcontext():
            save(obj, f, *args, **kwargs)

    torch.save = torch.serialization.save = call


def _bytes_on_the_device(value: Any) -> int:
    on_device = storages_in(value.state_dict() if isinstance(value, torch.nn.Module) else value).get("cuda:0", {})
    return sum(part.size for parts in on_device.values() for part in parts)


def list_torchs_downloads(scratch: Path) -> None:
    download = torch.hub.download_url_to_file

    @functools.wraps(download)
    def call(url: str, dst: str, *args: Any, **kwargs: Any) -> None:
        download(url, dst, *args, **kwargs)
        if (file := Path(dst).expanduser().resolve()).is_relative_to(Path(torch.hub.get_dir()).resolve()):
            with (scratch / downloads.TORCH_DOWNLOADS).open("ab") as listed:
                listed.write(os.fsencode(f"{downloads.digest(file)} {file}\n"))

    torch.hub.download_url_to_file = call


def avoid_direct_system_calls(scratch: Path) -> None:
    """Rust's temporary files do not go through the C library, so Landlock would refuse these two common writers."""
    os.environ["HF_HUB_DISABLE_XET"] = "1"

    def in_the_scratch_folder(module: Any) -> None:
        write = module.serialize_file

        def call(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                write(tensors, draft := os.path.join(folder, "draft"), *args, **kwargs)
                shutil.move(draft, filename)

        module.serialize_file = call

    wrapt.register_post_import_hook(in_the_scratch_folder, "safetensors")
