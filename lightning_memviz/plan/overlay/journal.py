"""The journal is what the preloaded library has recorded. An entry is a letter for its kind, a text and a zero byte."""

import os
from dataclasses import dataclass
from pathlib import Path

from lightning_memviz.model.notes import Note, NoteKind

# These entries have a path.
CHANGED = b"C"
OPENED = b"O"  # for writing. The file may still be unchanged.
REFUSED_WRITE = b"R"
# These have three lines: the host, the port and the script's line.
_CONNECTION = b"N"
_UPLOAD = b"U"
# These have a program's path.
_CONFINED = b"S"
_NOT_STARTED = b"P"
# This has the id of a process.
_SIGNAL = b"K"

_MAX_BLOCKED = 100  # each becomes a note in the capture


@dataclass(frozen=True)
class Journal:
    file: Path

    def entries(self, kind: bytes) -> list[str]:
        if not self.file.exists():
            return []
        texts = [entry[1:] for entry in self.file.read_bytes().split(b"\0") if entry.startswith(kind)]
        return list(dict.fromkeys(map(os.fsdecode, texts)))

    def blocked(self) -> list[Note]:
        """Returns what the script tried over the network, and the programs and signals that had to be held back."""
        found = [Note(NoteKind.REFUSED_CONNECTION, *_destination(entry)) for entry in self.entries(_CONNECTION)]
        found += [Note(NoteKind.DROPPED_UPLOAD, *_destination(entry)) for entry in self.entries(_UPLOAD)]
        found += [Note(NoteKind.CONFINED_PROGRAM, path) for path in self.entries(_CONFINED)]
        found += [Note(NoteKind.REFUSED_PROGRAM, path) for path in self.entries(_NOT_STARTED)]
        found += [Note(NoteKind.DROPPED_SIGNAL, process) for process in self.entries(_SIGNAL)]
        return found[:_MAX_BLOCKED]


def _destination(entry: str) -> tuple[str, int, str]:
    host, port, line = entry.rsplit("\n", 2)
    return host, int(port), line
