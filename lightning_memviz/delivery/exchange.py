"""The ranks send each other messages through the process group's key-value store.

There is no collective and no tensor here, and no call can block the job: each runs on a thread that we stop
waiting for.
"""

import json
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from lightning_memviz import threads

LAST_ROUND = 10**9  # nothing more will come from this rank
_CHUNK = 4 * 2**20  # a value over 8 MiB breaks the store's connection
_LATEST_RUN = "memviz/latest"
_POLL_SECONDS = 0.02
_QUICK_SECONDS = 0.25  # for a call that training may be waiting for, or that is soon made again
_CALL_SECONDS = 5.0  # for a call that must get through
_Result = TypeVar("_Result")


class RankPayload(NamedTuple):
    data: bytes
    round: int
    shared: bool  # whether the sender's folder is rank 0's too


class Announcement(NamedTuple):
    run_id: str
    folder: str


class Exchange:
    """Rank 0 announces each run, and the others join it. Every key of a run begins with its id.

    The store can outlive a restart of the job, and the nodes disagree on how many restarts there have been. So a rank
    tells an old announcement by its content: the run has ended, has another size, or has been joined by this rank.
    """

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._in_call = threading.Lock()
        self._is_stuck = False
        self._prefix: str | None = None  # once this rank is in a run
        self._sent = 0
        self._mail_read = 0
        self._members: set[int] = set()
        self.payloads: dict[int, RankPayload] = {}

    def announce(self, run: Announcement) -> None:
        def post() -> None:
            self._register(run)
            self._store.set(_LATEST_RUN, json.dumps([*run, self._world_size]))

        self._bounded(post, _CALL_SECONDS)

    def join(self, seconds: float) -> Announcement | None:
        deadline = time.monotonic() + seconds
        while True:
            run = self._bounded(self._join_if_new, _CALL_SECONDS)
            if run or time.monotonic() >= deadline:
                return run
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """Marks the run as ended, so that no rank may join it from now on. Only rank 0 does so."""
        if self._prefix and self._rank == 0:
            self._bounded(lambda: self._store.set(f"{self._prefix}/ended", "1"), _QUICK_SECONDS)

    def maxima(self, scalars: dict[str, float]) -> dict[str, float]:
        """Posts this rank's scalars. Rank 0 gets back the largest that any rank posted last."""

        def post() -> list[bytes]:
            self._store.set(f"{self._prefix}/scalars/{self._rank}", json.dumps(scalars))
            if self._rank:
                return []
            if len(self._members) < self._world_size:
                self._read_mail()
            return list(self._store.multi_get([f"{self._prefix}/scalars/{rank}" for rank in self._members]))

        largest = dict(scalars)
        if not self._prefix:
            return largest
        answers = self._bounded(post, _QUICK_SECONDS) or []
        for posted in answers:
            for key, value in json.loads(posted).items():
                largest[key] = max(value, largest.get(key, value))
        return largest

    def post_requests(self, count: int) -> None:
        """Posts, on rank 0, how many traces have been asked for from outside."""
        self._bounded(lambda: self._store.set(f"{self._prefix}/requests", str(count)), _CALL_SECONDS)

    def requests(self) -> int:
        if not self._prefix:
            return 0
        count = self._bounded(lambda: self._store.add(f"{self._prefix}/requests", 0), _QUICK_SECONDS)
        return count or 0

    def send(self, payload: RankPayload) -> None:
        self._sent += 1
        key = f"{self._prefix}/capture/{self._rank}/{self._sent}"

        def upload() -> None:
            starts = range(0, len(payload.data), _CHUNK)
            for start in starts:
                self._store.set(f"{key}/{start}", payload.data[start : start + _CHUNK])
            self._post([self._rank, [f"{key}/{start}" for start in starts], payload.round, payload.shared])
            self._store.check([key])  # the reply shows that all of it has arrived

        if self._prefix:
            self._bounded(upload, _CALL_SECONDS)

    def collect(self, round_: int, seconds: float) -> None:
        """Fills ``payloads``, until each rank that takes part has reached that round or the time is up."""
        if not self._prefix:
            return
        deadline = time.monotonic() + seconds
        while True:
            time_left = max(deadline - time.monotonic(), _QUICK_SECONDS)
            has_answered = self._bounded(self._read_mail, time_left)
            if not has_answered or self._have_all_reached(round_) or time.monotonic() >= deadline:
                return
            time.sleep(_POLL_SECONDS)

    def _have_all_reached(self, round_: int) -> bool:
        rounds = {rank: payload.round for rank, payload in list(self.payloads.items())}
        return all(rounds.get(rank, -1) >= round_ for rank in self._members - {0})

    def _join_if_new(self) -> Announcement | None:
        if not self._store.check([_LATEST_RUN]):
            return None
        run_id, folder, world_size = json.loads(self._store.get(_LATEST_RUN))
        if world_size != self._world_size or self._store.check([f"memviz/{run_id}/ended"]):
            return None
        if self._store.add(f"memviz/{run_id}/joined/{self._rank}", 1) > 1:
            return None
        run = Announcement(run_id, folder)
        self._register(run)
        return run

    def _register(self, run: Announcement) -> None:
        self._prefix = f"memviz/{run.run_id}"
        self._store.set(f"{self._prefix}/scalars/{self._rank}", "{}")
        self._post([self._rank])

    def _post(self, line: list[Any]) -> None:
        self._store.append(f"{self._prefix}/mail", json.dumps(line) + "\n")

    def _read_mail(self) -> bool:
        for line in self._store.get(f"{self._prefix}/mail").splitlines()[self._mail_read :]:
            rank, *notice = json.loads(line)
            self._members = self._members | {rank}
            if notice:
                keys, round_, shared = notice
                data = b"".join(map(self._store.get, keys))
                self.payloads[rank] = RankPayload(data, round_, shared)
                for key in keys:
                    self._store.delete_key(key)
            self._mail_read += 1
        return True

    def _bounded(self, function: Callable[[], _Result], seconds: float) -> _Result | None:
        """Returns the function's result, or None if the store fails or is slow.

        The store is left alone until a slow call has returned.
        """
        wait_for_lock = seconds
        if self._is_stuck and seconds <= _QUICK_SECONDS:
            wait_for_lock = 0
        if not self._in_call.acquire(timeout=wait_for_lock):
            return None
        results: list[_Result] = []

        def run() -> None:
            try:
                results.append(function())
            except (RuntimeError, OSError):  # its host has gone, which the job will notice by itself
                return
            finally:
                self._in_call.release()

        self._is_stuck = not threads.start("memviz-store", run).wait(seconds)
        if not results:
            return None
        return results[0]
