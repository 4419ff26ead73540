"""This schedule has the heap searched again, but only while memory grows that no scan explains."""

import time
from collections.abc import Callable

from lightning_memviz.findings.leaks import leak
from lightning_memviz.findings.leaks.series import SETTLED_AFTER, Series
from lightning_memviz.model.growth import GrowthSample, HeapSearch
from lightning_memviz.model.units import KIB, MIB

# Going through every library takes a second or two. So after the first times, it gets only a share of the run.
FREE_LIBRARY_SEARCHES = 2
LIBRARIES_TIME_SHARE = 0.005
_LEFT_BY_A_BATCH = 64 * KIB  # with no owner; that much is worth a second search
_FIRST_THRESHOLD = 8 * MIB  # of growth that no scan explains; less is not worth a search
_SEARCHES_FOR_A_GRAPH = 6  # enough to see it lengthen


class SearchSchedule:
    """The schedule reads the series of the searches so far, and never adds to it."""

    def __init__(self, searches: Series, is_first_graph_alive: Callable[[], bool]) -> None:
        self._searches = searches
        self._is_first_graph_alive = is_first_graph_alive
        self.left_by_a_batch = 0  # the most that a traced batch has left on the host with no owner
        self._unexplained: tuple[int, int] | None = None  # on the host and on the device, at the last search
        self._threshold = _FIRST_THRESHOLD  # of growth. It rises with each search that finds no growing holder.
        self._library_searches = 0
        self._next_in_libraries = 0.0

    def is_due(self, sample: GrowthSample) -> bool:
        if sample.count < SETTLED_AFTER:
            return False
        self._unexplained = self._unexplained or _unexplained(sample)
        if self._searches.all and sample.count <= self._searches.all[-1].count:
            return False
        return self._has_grown(sample) or self._has_a_lead() or self._misses_a_graph(sample)

    def may_search_libraries(self, started: float) -> bool:
        return started >= self._next_in_libraries

    def note_search(self, found: HeapSearch, beside: GrowthSample, started: float, *, has_garbage: bool) -> None:
        """Takes a search into account. Call it once the search is in the series."""
        if self._has_grown(beside) and not leak.has_suspect(self._searches):
            if has_garbage:  # the growth has an explanation, so the next search can wait longer
                self._threshold *= 8
            else:
                self._threshold *= 2
        self._unexplained = _unexplained(beside)
        if found.has_unreached:
            self._library_searches += 1
        has_used_free_searches = found.has_unreached and self._library_searches >= FREE_LIBRARY_SEARCHES
        if found.is_cut_short or has_used_free_searches:
            seconds = time.perf_counter() - started
            self._next_in_libraries = started + seconds / LIBRARIES_TIME_SHARE

    def _has_grown(self, sample: GrowthSample) -> bool:
        if not self._unexplained:
            return False
        pairs = zip(_unexplained(sample), self._unexplained, strict=True)
        return any(now >= before + self._threshold for now, before in pairs)

    def _has_a_lead(self) -> bool:
        """Tells whether a traced batch has left blocks with no owner, or the last search found a growing holder."""
        is_second = len(self._searches.all) == 1
        return (is_second and self.left_by_a_batch >= _LEFT_BY_A_BATCH) or leak.has_suspect(self._searches)

    def _misses_a_graph(self, sample: GrowthSample) -> bool:
        """Tells whether an old graph is alive while no attribute holds a long one.

        Its nodes are too small to show as growth.
        """
        return (
            len(self._searches.all) <= _SEARCHES_FOR_A_GRAPH
            and self._is_first_graph_alive()
            and all(held.nodes < sample.count for held in sample.held.values())
        )


def _unexplained(sample: GrowthSample) -> tuple[int, int]:
    return sample.host.anonymous - sample.host_tensor_bytes, sample.unexplained_bytes
