"""Waits until a command has been planned or has ended. Meanwhile it guards the host, and tells if it seems to hang."""

import codecs
import contextlib
import os
import re
import sysconfig
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import psutil

from lightning_memviz.plan import host_limit
from lightning_memviz.plan.processes import Started
from lightning_memviz.plan.protocol import HEARTBEAT_FILE, OUTPUT_FILE, PROGRESS_FILE, STACK_FILE, Result, stack_signal

QUIET_SECONDS = 10
_POLL_SECONDS = 0.03  # a script can fill about 100 MiB of the host's memory in this time
_START_SECONDS = 2  # for a shell that was left in the background to start its Python
_ANSWER_SECONDS = 3  # for a process to write its stack
_LINES, _TAIL_BYTES = 10, 2**14  # of the output
_PACKAGE = str(Path(__file__).parent.parent)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


class Watch:
    """Attributes:
    status: The exit status of the command's first process, once that has ended.
    """

    def __init__(
        self, started: Started, folder: Path, processes: Callable[[], list[psutil.Process]], tell: Callable[[str], None]
    ) -> None:
        self.status: int | None = None
        self._started, self._folder, self._processes, self._tell = started, folder, processes, tell
        self._exited_at = 0.0
        self._lines_told = 0
        self._shown_output, self._shown_at = "", time.time()
        (folder / PROGRESS_FILE).touch()

    def until_the_end(self) -> None:
        try:
            while not Result.is_final_in(self._folder) and self._goes_on():
                host_limit.check(self._processes)
                self._tell_the_progress()
                self._tell_if_quiet()
        except KeyboardInterrupt:
            self._tell(f"Interrupted. {self._latest_output()}{self._stack()}")
            raise

    def _goes_on(self) -> bool:
        if self.status is None:
            self.status = self._started.status(_POLL_SECONDS)
            self._exited_at = time.monotonic()
            return True
        time.sleep(_POLL_SECONDS)
        return self.status == 0 and self._has_left_a_job_behind()

    def _has_left_a_job_behind(self) -> bool:
        """A shell script may start the training with `nohup ... &`, and end."""
        left = self._processes()
        if time.monotonic() - self._exited_at < _START_SECONDS:
            return bool(left)
        return any(self._stack_file(process.pid).exists() for process in left)

    def _tell_the_progress(self) -> None:
        *whole_lines, _ = (self._folder / PROGRESS_FILE).read_text().split("\n")
        for line in whole_lines[self._lines_told :]:
            self._tell(line)
        self._lines_told = len(whole_lines)

    def _tell_if_quiet(self) -> None:
        since = (self._folder / HEARTBEAT_FILE).stat().st_mtime
        if time.time() - max(since, self._shown_at) <= QUIET_SECONDS:
            return
        latest = self._latest_output()
        if latest != self._shown_output:
            idle = f"The script has not used the device for {time.time() - since:.0f} s."
            self._tell(f"{idle} Ctrl-C shows where it is. {latest}")
            self._shown_output, self._shown_at = latest, time.time()

    def _latest_output(self) -> str:
        with (self._folder / OUTPUT_FILE).open("rb") as output:
            size = output.seek(0, os.SEEK_END)
            output.seek(max(0, size - _TAIL_BYTES))
            text = output.read().decode(errors="replace")
        lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n") if line.strip()]  # a bar's last state
        if not lines:
            return "It has printed nothing."
        return "\n  ".join(["Its latest output:", *lines[-_LINES:]])

    def _stack_file(self, pid: int) -> Path:
        return self._folder / f"{STACK_FILE}-{pid}"

    def _stack(self) -> str:
        """Asks the newest Python process. faulthandler answers even where the script waits in native code."""
        files = {process.pid: self._stack_file(process.pid) for process in self._processes()}
        pythons = [pid for pid, file in files.items() if file.exists()]
        if not pythons:
            return ""
        newest = max(pythons, key=lambda pid: files[pid].stat().st_mtime_ns)
        with contextlib.suppress(ProcessLookupError):
            os.kill(newest, stack_signal())
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not files[newest].stat().st_size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        time.sleep(0.1)  # for the rest of the answer
        return _as_a_traceback(files[newest].read_bytes())


def _as_a_traceback(answer: bytes) -> str:
    *_, main_thread = codecs.decode(answer, "unicode_escape").split("\n\n")
    frames = [(name, int(line), function, None) for name, line, function in _FRAME.findall(main_thread)]
    hidden = (f"{_PACKAGE}/", "<frozen", str(Path(sysconfig.get_path("stdlib"), "runpy.py")))
    shown = [frame for frame in reversed(frames) if not frame[0].startswith(hidden)]
    if not shown:
        return ""
    return "\nIt was at (most recent call last):\n" + "".join(traceback.format_list(shown)).rstrip()
