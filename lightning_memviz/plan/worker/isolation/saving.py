"""Helps the overlay where it cannot tell from outside what a file is."""

import io
import os
from pathlib import Path
from typing import Any

import torch

from lightning_memviz import patching
from lightning_memviz.capture.scan.scanner import storages_in
from lightning_memviz.model.units import MIB
from lightning_memviz.patching import Function, Target
from lightning_memviz.plan.overlay import downloads

_MAX_SAVED = 256 * MIB  # a smaller file is written whole, since a script may load it again
SAVES = [
    Target(module, "save", "keep made-up weights from filling the disk") for module in ("torch", "torch.serialization")
]
DOWNLOAD = Target("torch.hub", "download_url_to_file", "keep a real download after the plan")


def skip_large_data() -> None:
    """`torch.save` leaves out the data of large tensors on the device. It is made up, and could fill the disk."""
    for target in SAVES:
        patching.wrap(target, _save)


def _save(save: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(f, io.BytesIO) or _bytes_on_the_device(obj) <= _MAX_SAVED:
        save(obj, f, *args, **kwargs)
        return
    with torch.serialization.skip_data():
        save(obj, f, *args, **kwargs)


def _bytes_on_the_device(value: Any) -> int:
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    on_device = storages_in(value).get("cuda:0", {})
    return sum(part.size for parts in on_device.values() for part in parts)


def list_torchs_downloads(scratch: Path) -> None:
    def note_download(url: str, dst: str, *args: Any, **kwargs: Any) -> None:
        file = Path(dst).expanduser().resolve()
        if file.is_relative_to(Path(torch.hub.get_dir()).resolve()):
            with (scratch / downloads.TORCH_DOWNLOADS).open("ab") as listed:
                listed.write(os.fsencode(f"{downloads.digest(file)} {file}\n"))

    patching.after(DOWNLOAD, note_download)
