"""`lightning-memviz trace` talks to a running job through files. Each caller has its own two."""

import uuid
from dataclasses import dataclass

from lightning_memviz.store.files import FsPath

POLL_SECONDS = 2.0
DONE = "done"
_FOLDER = ".memviz-trace"
_REQUEST = ".request"
_ANSWER = ".answer"


@dataclass(frozen=True)
class TraceRequest:
    run: FsPath
    name: str

    @classmethod
    def send(cls, run: FsPath) -> "TraceRequest":
        request = cls(run, uuid.uuid4().hex)
        request._file(_REQUEST).write(b"")
        return request

    def answer(self, progress: str) -> None:
        """Writes the job's answer. ``progress`` is ``DONE``, or anything that changes while the job lives."""
        self._file(_ANSWER).write(progress.encode())

    def read_answer(self) -> str:
        """Returns the job's answer, which is empty until the job has answered."""
        file = self._file(_ANSWER)
        file.fs.invalidate_cache(file.parent.path)
        try:
            return file.read().decode(errors="replace")
        except FileNotFoundError:
            return ""

    def remove(self) -> None:
        self._file(_REQUEST).remove()
        self._file(_ANSWER).remove()

    def _file(self, suffix: str) -> FsPath:
        return self.run / _FOLDER / f"{self.name}{suffix}"


def take_new(run: FsPath) -> list[TraceRequest]:
    """Returns the requests that have come since the last call."""
    files = [file for file in (run / _FOLDER).entries() if file.name.endswith(_REQUEST)]
    for file in files:
        file.remove()
    return [TraceRequest(run, file.name.removesuffix(_REQUEST)) for file in files]
