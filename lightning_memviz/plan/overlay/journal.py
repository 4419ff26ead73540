"""Reads what the preloaded library has recorded. Each entry is a letter for its kind, a text, and a zero byte."""

import os
from dataclasses import dataclass
from pathlib import Path

from lightning_memviz.model.notes import Note, NoteKind

CHANGED, OPENED, REFUSED_WRITE = b"C", b"O", b"R"  # each with a path. What was opened for writing may be unchanged.
_CONNECTION, _UPLOAD = b"N", b"U"  # each with three lines: the host, the port and the script's line
_CONFINED, _NOT_STARTED = b"S", b"P"  # each with a program's path
_MAX_BLOCKED = 100


@dataclass(frozen=True)
class Journal:
    file: Path

    def entries(self, kind: bytes) -> list[str]:
        if not self.file.exists():
            return []
        texts = [entry[1:] for entry in self.file.read_bytes().split(b"\0") if entry.startswith(kind)]
        return list(dict.fromkeys(map(os.fsdecode, texts)))

    def blocked(self) -> list[Note]:
        """Returns what the script tried over the network, and the programs that had to be held back."""
        found = [Note(NoteKind.REFUSED_CONNECTION, *_destination(entry)) for entry in self.entries(_CONNECTION)]
        found += [Note(NoteKind.DROPPED_UPLOAD, *_destination(entry)) for entry in self.entries(_UPLOAD)]
        found += [Note(NoteKind.CONFINED_PROGRAM, path) for path in self.entries(_CONFINED)]
        found += [Note(NoteKind.REFUSED_PROGRAM, path) for path in self.entries(_NOT_STARTED)]
        return found[:_MAX_BLOCKED]


def _destination(entry: str) -> tuple[str, int, str]:
    host, port, line = entry.rsplit("\n", 2)
    return host, int(port), line
