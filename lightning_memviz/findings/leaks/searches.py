"""Chooses when to search the heap: once at the start, and then only while memory grows that no scan explains."""

import time
import weakref
from collections.abc import Callable

from torch import Tensor

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.findings.leaks import leak
from lightning_memviz.findings.leaks.hidden import Hidden, find_hidden
from lightning_memviz.findings.leaks.host_growth import SETTLED_AFTER
from lightning_memviz.findings.leaks.scans import Scan
from lightning_memviz.findings.leaks.verdicts import MIN_HELD_BYTES, Verdicts
from lightning_memviz.model.events import Storages
from lightning_memviz.model.units import KIB, MIB

FREE_LIBRARY_SEARCHES, LIBRARIES_TIME_SHARE = 2, 0.005  # going through every library takes a second or two
_LEFT_BY_A_BATCH = 64 * KIB
_FIRST_THRESHOLD = 8 * MIB
_SEARCHES_FOR_A_GRAPH = 6  # enough to see it lengthen


class Searches:
    """In each method, ``known`` is the storages that the scan has explained."""

    def __init__(self, verdicts: Verdicts, is_first_graph_alive: Callable[[], bool]) -> None:
        self._verdicts, self._is_first_graph_alive = verdicts, is_first_graph_alive
        self._unexplained: tuple[int, int] | None = None  # on the host and on the device, at the last search
        self._threshold = _FIRST_THRESHOLD  # of growth. It rises with each search that finds no growing holder.
        self._older_garbage: list[weakref.ref[Tensor]] = []  # from before the run
        self._library_searches, self._next_in_libraries = 0, 0.0

    def at_the_start(self, adapter: TrainingAdapter, scan: Scan, known: list[Storages]) -> None:
        hidden = find_hidden(adapter, known, least=MIN_HELD_BYTES, is_first=True, ignored=[], with_libraries=True)
        self._older_garbage = hidden.unreached
        self._verdicts.add_search(hidden, scan)

    def if_memory_grows(self, adapter: TrainingAdapter, scan: Scan, known: list[Storages]) -> None:
        if scan.count < SETTLED_AFTER:
            return
        unexplained = scan.host.anonymous - scan.host_tensor_bytes, scan.unexplained_bytes
        self._unexplained = before = self._unexplained or unexplained
        has_grown = any(now >= then + self._threshold for now, then in zip(unexplained, before, strict=True))
        earlier = self._verdicts.searches.all
        if (earlier and scan.count <= earlier[-1].count) or not (
            has_grown or self._has_a_lead() or self._misses_a_graph(scan)
        ):
            return
        self._unexplained = unexplained
        self._verdicts.add_search(self._search(adapter, known), scan)
        if has_grown and not leak.has_suspect(self._verdicts.searches):
            self._threshold *= 8 if self._verdicts.has_garbage else 2

    def _has_a_lead(self) -> bool:
        """A traced batch has left blocks with no owner, or the last search found a holder that had grown."""
        searches = self._verdicts.searches
        is_second = len(searches.all) == 1
        return (is_second and self._verdicts.left_by_a_batch >= _LEFT_BY_A_BATCH) or leak.has_suspect(searches)

    def _misses_a_graph(self, scan: Scan) -> bool:
        """An old graph is alive, and no attribute holds a long one. Its nodes are too small to show as growth."""
        return (
            len(self._verdicts.searches.all) <= _SEARCHES_FOR_A_GRAPH
            and self._is_first_graph_alive()
            and all(held.nodes < scan.count for held in scan.holdings.by_path.values())
        )

    def _search(self, adapter: TrainingAdapter, known: list[Storages]) -> Hidden:
        started = time.perf_counter()
        with_libraries = started >= self._next_in_libraries
        hidden = find_hidden(
            adapter, known, least=0, is_first=False, ignored=self._older_garbage, with_libraries=with_libraries
        )
        if hidden.unreached:
            self._library_searches += 1
            if self._library_searches >= FREE_LIBRARY_SEARCHES:
                self._next_in_libraries = started + (time.perf_counter() - started) / LIBRARIES_TIME_SHARE
        return hidden
