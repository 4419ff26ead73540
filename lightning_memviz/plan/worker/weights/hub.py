"""Downloads only the header of a large file of weights from Hugging Face's hub."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from lightning_memviz import patching
from lightning_memviz.model.notes import Note, NoteKind
from lightning_memviz.model.units import MIB
from lightning_memviz.patching import Function, Target
from lightning_memviz.plan import overlay
from lightning_memviz.plan.protocol import note_on_the_way, scratch_folder
from lightning_memviz.plan.worker.weights.sparse_file import LENGTH_BYTES

DOWNLOAD = Target("huggingface_hub.file_download", "http_get", "download no weights for a plan")
FILE = Target("huggingface_hub.file_download", "_download_to_tmp_and_move", "tell which download has weights")
LARGEST_DOWNLOAD = 128 * MIB  # a smaller model may serve the data, as a tokenizer does, and comes in seconds
_PICKLED_WEIGHTS = re.compile(r"(.*/)?(diffusion_)?pytorch_model[^/]*\.bin")
_loads_by_config: list[object] = []  # one for each such load that is running
_names: dict[str, str] = {}  # of the files that are made up, by their URL


class _HasEnough(Exception):
    pass


def fetch_only_headers() -> None:
    patching.before(FILE, _decide)
    patching.wrap(DOWNLOAD, _download)


@contextlib.contextmanager
def without_pickled_weights() -> Iterator[None]:
    """Meanwhile a large file of those, which has no header, is only a hole. The caller makes up what it lacks."""
    _loads_by_config.append(None)
    try:
        yield
    finally:
        _loads_by_config.pop()


def _decide(
    *, destination_path: Path, url_to_download: str, expected_size: int | None, filename: str, **_: Any
) -> None:
    is_large = (expected_size or 0) > LARGEST_DOWNLOAD
    can_be_made_up = filename.endswith(".safetensors") or (_loads_by_config and _PICKLED_WEIGHTS.fullmatch(filename))
    is_data = "/datasets/" in url_to_download or "datasets--" in str(destination_path)
    if is_large and can_be_made_up and not is_data and not overlay.is_kept(scratch_folder(), destination_path):
        _names[url_to_download] = filename
    else:
        _names.pop(url_to_download, None)


def _download(download: Function, url: str, temp_file: BinaryIO, **options: Any) -> None:
    if url not in _names:
        download(url, temp_file, **options)
        return
    if not _names[url].endswith(".safetensors"):
        temp_file.truncate(options["expected_size"])
        return
    headers = options.get("headers") or {}
    length = int.from_bytes(_first_bytes(download, url, headers, LENGTH_BYTES), "little")
    temp_file.truncate(0)
    temp_file.write(_first_bytes(download, url, headers, LENGTH_BYTES + length))
    temp_file.flush()
    temp_file.truncate(options["expected_size"])
    note_on_the_way(Note(NoteKind.MADE_UP_WEIGHTS, _model_in(url) or _names[url]))


def _first_bytes(download: Function, url: str, headers: dict[str, str], count: int) -> bytes:
    """A server that ignores the range is cut off."""

    class Start(io.BytesIO):
        def write(self, data: Any) -> int:
            written = super().write(data)
            if self.tell() >= count:
                raise _HasEnough
            return written

    start = Start()
    with contextlib.suppress(_HasEnough):
        download(url, start, headers={**headers, "Range": f"bytes=0-{count - 1}"})
    return start.getvalue()[:count]


def _model_in(url: str) -> str:
    match = re.search(r"([^/]+/)?[^/]+(?=/resolve/)", unquote(urlsplit(url).path))
    return match[0] if match else ""
