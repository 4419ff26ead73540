"""Weighs the scans and the heap searches together, so that one cause gives one finding."""

from collections.abc import Callable, Iterator

from lightning_memviz.capture.scan.search import variables_in_use
from lightning_memviz.findings.leaks import device_growth, host_growth, leak, leftovers, pile_up
from lightning_memviz.findings.leaks.hidden import Hidden
from lightning_memviz.findings.leaks.holders import Holding, Holdings
from lightning_memviz.findings.leaks.scans import Scan, Scans
from lightning_memviz.findings.what_if import MIN_SHARE
from lightning_memviz.model.labels import HOST, HOST_GROWTH, LEAK, OTHER
from lightning_memviz.model.run import Capture, Finding, Growth, ScannedSize
from lightning_memviz.model.units import MIB
from lightning_memviz.model.view import TableView

CODES = (LEAK, HOST_GROWTH, "pile_up", "leftover", "garbage")
MIN_HELD_BYTES = 16 * MIB


class Verdicts:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.scans, self.searches = Scans(), Scans()
        self.stage_to_trace: str | None = None  # a traced batch of it would show the line that leaks
        self.left_by_a_batch = 0  # the most that a traced batch has left on the host with no owner
        self._at_start: Hidden | None = None
        self._garbage: Finding | None = None
        self._piles: dict[str, pile_up.PileUp] = {}
        self._running_piles: list[pile_up.PileUp] = []
        self._in_workers: Finding | None = None  # it stands after the workers have gone
        self._buffers: dict[str, Holding] = {}
        self._growth_at_buffers = 0
        self._peaks: dict[str, int] = {}  # by device
        self._last_seen_trace = -1
        self._has_asked_for_a_trace = False

    @property
    def has_piles(self) -> bool:
        return bool(self._piles)

    @property
    def has_garbage(self) -> bool:
        return self._garbage is not None

    def add_search(self, hidden: Hidden, beside: Scan) -> None:
        if self._at_start is None:
            # A teacher or a table that the step's code reads from a global is not left over.
            in_use = variables_in_use() if hidden.held else set()
            idle = {key: held for key, held in hidden.held.items() if key.variable.split()[0] not in in_use}
            self._at_start = hidden._replace(held=idle)
        else:
            capture = self._capture
            found = leftovers.garbage_of_batches(hidden, capture.rank, capture.setup.device, self._least)
            self._garbage = max(filter(None, [found, self._garbage]), key=lambda each: each.bytes or 0, default=None)
        held = {holder.path: each for holder, each in hidden.held.items()}
        if hidden.is_complete or held:
            self.searches.add(
                Scan(beside.batches, Holdings(held, []), batch_elements=beside.batch_elements, ends=beside.ends)
            )

    def note_piles(self, stage: str, start: Scan, batches_left: int | None) -> None:
        self._running_piles = list(pile_up.find(stage, start, self.scans.all[-1], batches_left))
        if batches_left == 0:
            for pile in self._running_piles:
                self._piles[pile.path] = max(self._piles.get(pile.path, pile), pile, key=lambda each: each.size)
            self._running_piles = []

    def update(self, awaited: set[str], find_buffers: Callable[[], dict[str, Holding]]) -> list[Finding]:
        """Puts today's findings into the capture, in place of the earlier ones."""
        self._read_new_traces()
        capture, growth, found = self._capture, [], []
        scanned = leak.find(self.scans, awaited)
        paths = {each.path for each in scanned}  # a search finds the rest of a holder that is too large for one scan
        searched = [each for each in leak.find(self.searches, awaited) if each.path not in paths]
        is_partial = any(each.held.extrapolated for each in scanned)
        for each in (*scanned, *searched):
            is_on_device = each.rate and each.held.on_host * 2 < each.held.size
            full = device_growth.when_full(self.scans.all, each.rate or 0) if is_on_device else ""
            found.append(Finding(LEAK, capture.rank, each.path, each.rate, each.message + full))
            growth += [each.growth] if each.rate else []
        piles = self._large_piles(paths)
        found += [Finding("pile_up", capture.rank, *pile) for pile in piles]
        growth += [self.scans.growth_of(pile.path) for pile in piles]
        if self._at_start and self._peaks:
            found += leftovers.at_the_start(self._at_start, capture.rank, capture.setup.device, self._least)
        found += filter(None, [self._garbage])

        # What a heap search has found growing explains the totals, even before it has grown for long enough.
        if not (self._garbage or searched or is_partial or leak.has_suspect(self.searches)):
            for finding, series in self._on_device():
                found.append(finding)
                growth.append(series)
            if not any(each.rate is None for each in scanned):
                found += self._in_main_process(find_buffers)
        if in_workers := host_growth.in_workers(self.scans.all):
            self._in_workers = Finding(HOST_GROWTH, capture.rank, "workers", in_workers[0].rate, in_workers[1])
        found += filter(None, [self._in_workers])
        capture.findings = [each for each in capture.findings if each.code not in CODES] + found
        capture.growth = growth
        return found

    @property
    def _least(self) -> int:
        return max(MIN_HELD_BYTES, int(MIN_SHARE * self._peaks.get(self._capture.setup.device, 0)))

    def _large_piles(self, leaking: set[str]) -> list[pile_up.PileUp]:
        piles = {**{each.path: each for each in self._running_piles}, **self._piles}
        large = [each for each in piles.values() if each.size >= self._least]
        paths = leaking | {each.path for each in large}
        innermost = (each for each in large if not any(path.startswith(f"{each.path}[") for path in paths))
        return sorted((each for each in innermost if each.path not in leaking), key=lambda each: -each.size)[
            : leak.MAX_LEAKS
        ]

    def _on_device(self) -> Iterator[tuple[Finding, Growth]]:
        if not (found := device_growth.find(self.scans.all)):
            return
        (rise, stage), capture = found, self._capture
        device, traces = capture.setup.device, [each for each in capture.traces if each.position.stage == stage]
        line = device_growth.surviving_line(traces[-1], device) if traces else None
        if traces and not line and not self._has_asked_for_a_trace:  # the growth began after the traced batches
            self.stage_to_trace, self._has_asked_for_a_trace = stage, True
            return
        message = device_growth.describe(device, rise, stage, line) + device_growth.when_full(self.scans.all, rise.rate)
        series = [ScannedSize(scan.count, scan.unexplained_bytes) for scan in self.scans.all]
        yield Finding(LEAK, capture.rank, line or device, rise.rate, message), Growth(line or device, series)

    def _in_main_process(self, find_buffers: Callable[[], dict[str, Holding]]) -> Iterator[Finding]:
        rise = host_growth.in_main_process(self.scans.all, self._peaks.get(HOST, 0))
        if rise:
            if 2 * rise.growth >= 3 * self._growth_at_buffers:
                self._buffers, self._growth_at_buffers = find_buffers(), rise.growth
            message = host_growth.describe_main_process(rise, self._buffers, self.scans.all[-1].long_graphs)
            yield Finding(HOST_GROWTH, self._capture.rank, "", rise.rate, message)

    def _read_new_traces(self) -> None:
        for trace in self._capture.traces:
            if trace.index > self._last_seen_trace:
                self._last_seen_trace = trace.index
                for view in map(TableView, trace.tables):
                    blocks, device = view.blocks, view.table.device
                    self._peaks[device] = max(self._peaks.get(device, 0), int(view.totals.max()))
                    left = (
                        (blocks.category == OTHER) & (blocks.allocated_at > 0) & (blocks.freed_at == view.event_count)
                    )
                    if device == HOST:
                        self.left_by_a_batch = max(self.left_by_a_batch, int(blocks.size[left].sum()))
