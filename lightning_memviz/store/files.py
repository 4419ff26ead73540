"""This module reads and writes whole files on any fsspec path."""

import contextlib
import glob
import gzip
import io
import json
import os
import pickle
import posixpath
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.units import GIB, MIB, format_size

MAX_UNPACKED_BYTES = GIB  # a small gzip file can unpack to more than the host has
UNKNOWN_FORMAT = "not a memviz capture, a torch.profiler trace or a CUDA memory snapshot"
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARKS_AND_SPACES = b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n"


@dataclass(frozen=True)
class FsPath:
    """This is a path on any file system that fsspec knows.

    It is never a pattern, as it would be to fsspec's `rm` and `mv`.
    """

    fs: Any
    path: str

    @classmethod
    def of(cls, location: str | os.PathLike[str]) -> "FsPath":
        text = os.fspath(location)
        if "://" not in text:  # fsspec would read "::" in a local name as a chain of URLs
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/"))
        try:
            return cls(*fsspec.core.url_to_fs(text))
        except (ValueError, ImportError) as error:
            raise MemvizError(f"{text}: {error}") from error

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "FsPath":
        return FsPath(self.fs, posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_root(self) -> bool:
        """Tells whether this is the top of a file system or a bucket, beside which no folder can be made."""
        if "/" in self.path.strip("/"):
            return False
        return not self.is_local or not self.name

    def __truediv__(self, name: str) -> "FsPath":
        return FsPath(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        return str(self.fs.unstrip_protocol(self.path))

    def is_folder(self) -> bool:
        return bool(self.fs.isdir(self.path))

    def exists(self) -> bool:
        return bool(self.fs.exists(self.path))

    def entries(self) -> list["FsPath"]:
        self.fs.invalidate_cache(self.path)
        if not self.is_folder():
            return []
        paths = (path.rstrip("/") for path in self.fs.ls(self.path, detail=False))
        return [FsPath(self.fs, path) for path in sorted(paths) if path != self.path]

    def read(self) -> bytes:
        if self.is_local:  # fsspec would log the call, and the job may be printing all that is logged
            return Path(self.path).read_bytes()
        return bytes(self.fs.cat_file(self.path))

    def write(self, data: bytes) -> None:
        """Writes the file so that it appears whole or not at all."""
        self.fs.makedirs(self.parent.path, exist_ok=True)
        if not self.is_local and getattr(self.fs, "async_impl", False):
            self.fs.pipe_file(self.path, data)  # object stores commit an upload at once, and cannot rename
            return
        scratch = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.tmp"
        try:
            if self.is_local:
                Path(scratch.path).write_bytes(data)
            else:
                self.fs.pipe_file(scratch.path, data)
            scratch._move_to(self)
        except BaseException:
            with contextlib.suppress(OSError):
                scratch.remove()
            raise

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if not self.is_folder() or (self.is_local and os.path.islink(self.path)):
                self.fs.rm_file(self.path)
                return
            for entry in self.entries():
                entry.remove()
            if self.is_folder():  # in an object store, a folder goes with its last file
                self.fs.rmdir(self.path)

    def _move_to(self, target: "FsPath") -> None:
        if self.is_local:
            os.replace(self.path, target.path)
        elif type(self.fs).mv is not fsspec.AbstractFileSystem.mv and not glob.has_magic(target.path):
            self.fs.mv(self.path, target.path)  # a true rename
        else:
            self.fs.pipe_file(target.path, self.read())
            self.remove()


def read_document(path: FsPath) -> Any:
    """Returns the JSON or the pickled plain data in a file, gzipped or not."""
    try:
        with path.fs.open(path.path, "rb") as file:
            return parse_document(file)
    except OSError as error:
        raise MemvizError(f"{path}: {error.strerror or 'cannot be read'}") from error
    except MemvizError as error:
        raise MemvizError(f"{path}: {error}") from error


def parse_document(file: IO[bytes]) -> Any:
    stream = _unzipped(file)
    try:
        data = _read_object(stream)
        if data.startswith(pickle.PROTO):
            return _unpickle(data)
        return json.loads(data)  # takes UTF-8, -16 or -32, with or without a byte-order mark
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise MemvizError("the file is cut short or damaged") from error
    except RecursionError as error:
        raise MemvizError("the JSON is nested past the limit of about 1,000 levels") from error
    except MemvizError:
        raise
    except ValueError as error:
        raise MemvizError(f"the JSON is cut short or damaged ({error})") from error


def _unzipped(file: IO[bytes]) -> IO[bytes] | gzip.GzipFile:
    magic = file.read(2)
    file.seek(0)
    if magic == _GZIP_MAGIC:
        return gzip.GzipFile(fileobj=file)
    return file


class _PlainUnpickler(pickle.Unpickler):
    """This unpickler refuses all classes and functions. A pickle can run code only through one that it names."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise MemvizError(f"{UNKNOWN_FORMAT}: this pickle refers to {module}.{name}, which is never loaded")


def _unpickle(data: bytearray) -> Any:
    try:
        return _PlainUnpickler(io.BytesIO(data)).load()
    except (MemvizError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise MemvizError(f"the pickle is cut short or damaged ({error})") from error


def _read_object(stream: IO[bytes] | gzip.GzipFile) -> bytearray:
    data = bytearray(stream.read(MIB))
    if not data:
        raise MemvizError("the file is empty")
    first_byte = bytes(data).lstrip(_BYTE_ORDER_MARKS_AND_SPACES)[:1]
    if first_byte not in (b"{", b"[", b"", pickle.PROTO):
        raise MemvizError(UNKNOWN_FORMAT)
    while chunk := stream.read(16 * MIB):
        data += chunk
        if len(data) > MAX_UNPACKED_BYTES:
            raise MemvizError(f"unpacks to more than the limit of {format_size(MAX_UNPACKED_BYTES)}")
    return data
