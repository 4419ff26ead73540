"""Messages between ranks, through the process group's key-value store.

There is no collective and no tensor here, and no call can block the job: each runs on a thread that we stop
waiting for.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from lightning_memviz.capture.torch_private.distributed import default_store

LAST_ROUND = 10**9  # nothing more will come from this rank
_CHUNK = 4 * 2**20  # a value over 8 MiB breaks the store's connection
_POLL_SECONDS = 0.02
_QUICK_SECONDS = 0.25
_CALL_SECONDS = 5.0
_Result = TypeVar("_Result")


class RankPayload(NamedTuple):
    data: bytes
    round: int
    shared: bool  # whether the sender's folder is rank 0's too


class Exchange:
    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._call: threading.Thread | None = None
        self._sent = self._mail_read = 0
        self._members: set[int] = set()
        self.payloads: dict[int, RankPayload] = {}
        # Every rank opens its runs in the same order, so the count names the run without anyone being asked.
        attempt = f"memviz/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._prefix = f"{attempt}/{self._bounded(lambda: store.add(f'{attempt}/opened/{rank}', 1), _CALL_SECONDS)}"
        self._bounded(self._register, _CALL_SECONDS)

    @classmethod
    def open(cls, rank: int, world_size: int) -> "Exchange | None":
        if world_size == 1 or not torch.distributed.is_available() or not torch.distributed.is_initialized():
            return None
        return cls(default_store(), rank, world_size)

    def announce(self, message: list[str]) -> None:
        self._bounded(lambda: self._store.set(f"{self._prefix}/run", json.dumps(message)), _CALL_SECONDS)

    def announcement(self, seconds: float) -> list[str] | None:
        key = f"{self._prefix}/run"
        deadline = time.monotonic() + seconds
        while True:
            found = self._bounded(lambda: self._store.get(key) if self._store.check([key]) else None, _CALL_SECONDS)
            if found or time.monotonic() >= deadline:
                return json.loads(found) if found else None
            time.sleep(_POLL_SECONDS)

    def maxima(self, scalars: dict[str, float]) -> dict[str, float]:
        """Post this rank's scalars. Rank 0 gets back the largest that any rank posted last."""

        def post() -> list[bytes]:
            self._store.set(f"{self._prefix}/scalars/{self._rank}", json.dumps(scalars))
            if self._rank:
                return []
            if len(self._members) < self._world_size:
                self._read_mail()
            return list(self._store.multi_get([f"{self._prefix}/scalars/{rank}" for rank in self._members]))

        largest = dict(scalars)
        for posted in self._bounded(post, _QUICK_SECONDS) or ():
            for key, value in json.loads(posted).items():
                largest[key] = max(value, largest.get(key, value))
        return largest

    def send(self, payload: RankPayload) -> None:
        self._sent += 1
        key = f"{self._prefix}/capture/{self._rank}/{self._sent}"

        def upload() -> None:
            starts = range(0, len(payload.data), _CHUNK)
            for start in starts:
                self._store.set(f"{key}/{start}", payload.data[start : start + _CHUNK])
            self._post([self._rank, [f"{key}/{start}" for start in starts], payload.round, payload.shared])
            self._store.check([key])  # the reply shows that all of it has arrived

        self._bounded(upload, _CALL_SECONDS)

    def collect(self, round_: int, seconds: float) -> None:
        """Fill ``payloads``, until each rank that takes part has reached that round or the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            answered = self._bounded(self._read_mail, max(deadline - time.monotonic(), _QUICK_SECONDS))
            rounds = {rank: payload.round for rank, payload in list(self.payloads.items())}
            waiting = any(rounds.get(rank, -1) < round_ for rank in self._members - {0})
            if not answered or not waiting or time.monotonic() >= deadline:
                return
            time.sleep(_POLL_SECONDS)

    def _register(self) -> None:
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
                self.payloads[rank] = RankPayload(b"".join(map(self._store.get, keys)), round_, shared)
                for key in keys:
                    self._store.delete_key(key)
            self._mail_read += 1
        return True

    def _bounded(self, function: Callable[[], _Result], seconds: float) -> _Result | None:
        """None if the store fails or is slow. It is left alone until a slow call has returned."""
        if self._call and self._call.is_alive():
            self._call.join(seconds if seconds > _QUICK_SECONDS else 0)
            if self._call.is_alive():
                return None
        results: list[_Result] = []

        def run() -> None:
            try:
                results.append(function())
            except (RuntimeError, OSError):  # its host has gone, which the job will notice by itself
                return

        self._call = threading.Thread(target=run, name="memviz-store", daemon=True)
        self._call.start()
        self._call.join(seconds)
        return results[0] if results else None
