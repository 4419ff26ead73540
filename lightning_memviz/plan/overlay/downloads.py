"""This module moves real downloads from the upper layers into the hubs' caches. It adds files, and replaces none."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from lightning_memviz.plan.preloading import cache_home

TORCH_DOWNLOADS = "torch-downloads"  # a file in the scratch folder, with a line for each: its SHA-256 and its path
_REPOSITORY = re.compile(r"[a-z]+s--.+")  # such as models--google--t5


def caches() -> list[Path]:
    defaults = {"HF_HOME": f"{cache_home()}/huggingface", "HF_HUB_CACHE": "", "TORCH_HOME": f"{cache_home()}/torch"}
    folders = filter(None, (os.environ.get(name) or default for name, default in defaults.items()))
    return [Path(folder).expanduser().resolve() for folder in folders]


def digest(file: Path, algorithm: str = "sha256", prefix: bytes = b"") -> str:
    result = hashlib.new(algorithm, prefix)
    with file.open("rb") as content:
        while chunk := content.read(2**20):
            result.update(chunk)
    return result.hexdigest()


def keep(uppers: Mapping[Path, Path], scratch: Path) -> None:
    """Keeps the real downloads. ``uppers`` has each upper folder by its real one, the deepest first."""
    for real, upper in uppers.items():
        for name, folders, _ in os.walk(upper):
            if _REPOSITORY.fullmatch(os.path.basename(name)) and "snapshots" in folders:
                with contextlib.suppress(OSError):  # a cache that is full or read-only must not cost the plan
                    _keep_repository(Path(name), real / Path(name).relative_to(upper), upper)
    _keep_torch_downloads(uppers, scratch / TORCH_DOWNLOADS)


def _keep_torch_downloads(uppers: Mapping[Path, Path], listed: Path) -> None:
    if not listed.exists():
        return
    for line in listed.read_bytes().splitlines():
        expected, name = os.fsdecode(line).split(" ", 1)
        real = next(filter(Path(name).is_relative_to, uppers))
        file = uppers[real] / Path(name).relative_to(real)
        with contextlib.suppress(OSError):
            if digest(file) == expected:
                _add(file, Path(name), uppers[real])


def _keep_repository(upper: Path, real: Path, layer: Path) -> None:
    """Keeps the files of a repository of Hugging Face's whose hashes are right.

    Each blob is named after a hash of its content, so what the script made up cannot pass for one.
    """
    for link in filter(Path.is_symlink, upper.glob("snapshots/*/**/*")):
        target = Path(os.readlink(link))
        kept = real / link.relative_to(upper)
        leads_to = Path(os.path.normpath(kept.parent / target))
        if target.is_absolute() or leads_to.parent != real / "blobs":
            continue
        blob = real / "blobs" / target.name
        if not blob.exists() and link.is_file() and not has_a_hole(link) and _has_the_hash(link, blob.name):
            _add(link, blob, layer)
        if blob.exists() and not os.path.lexists(kept):
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.symlink_to(target)
    for reference in filter(Path.is_file, upper.glob("refs/**/*")):
        commit = reference.read_text(errors="replace")
        if re.fullmatch(r"[0-9a-f]{40}", commit) and (real / "snapshots" / commit).exists():
            _add(reference, real / reference.relative_to(upper), layer)


def has_a_hole(file: Path) -> bool:
    """A file of made-up weights has one."""
    with file.open("rb") as content:
        size = content.seek(0, os.SEEK_END)
        return size > 0 and os.lseek(content.fileno(), 0, os.SEEK_HOLE) < size // 2


def _has_the_hash(file: Path, expected: str) -> bool:
    """Tells whether the file has that hash, which is git's for a small file and SHA-256 for a large one."""
    if len(expected) == 40:  # the digits of a SHA-1
        header = b"blob %d\0" % file.stat().st_size
        return digest(file, "sha1", header) == expected
    return digest(file) == expected


def _add(file: Path, destination: Path, layer: Path) -> None:
    """Adds the file so that it appears at once, since a real job may be reading the cache."""
    if os.path.lexists(destination):
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as folder:
        draft = Path(folder, "draft")
        is_ours = file.resolve().is_relative_to(layer)  # and not a reference to a real file
        if is_ours and file.stat().st_dev == destination.parent.stat().st_dev:
            os.link(file.resolve(), draft)
        else:
            shutil.copy(file, draft)
        draft.rename(destination)
