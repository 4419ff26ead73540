"""Plans a job for several cards. Those that make the same allocations share one run, and each gets a replay of it."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from lightning_memviz import debug
from lightning_memviz.errors import MemvizError
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.job import Job
from lightning_memviz.model.labels import GRADIENTS, OPTIMIZER, PARAMETERS
from lightning_memviz.model.notes import NoteKind, of_kind
from lightning_memviz.model.plan import Allowance, CardRow, Fit, Verdict
from lightning_memviz.model.units import GIB
from lightning_memviz.plan.host_limit import HostIsFull
from lightning_memviz.plan.launch import WorkerRun, cause_of, run_command
from lightning_memviz.plan.machine import Machine
from lightning_memviz.plan.planner import Planner
from lightning_memviz.plan.protocol import REPLAYS_FILE, RUN_FOLDER

_REPLAY = [sys.executable, "-m", "lightning_memviz.plan.worker.replay"]
# The first compute capability of each. Within one, torch has the same kernels and gives cuBLAS the same workspace.
_FAMILIES = (70, 75, 80, 90, 120)
_WORLD_SIZES = [2**power for power in range(11)]  # those that are tried for a sharded job
_MAX_DOUBLINGS = 2  # beyond the number of GPUs that was expected to fit


def _family(machine: Machine) -> int:
    return max(first for first in _FAMILIES if first <= machine.gpu.card.capability)


@dataclass
class _SharedRun:
    run: WorkerRun
    fits: dict[Machine, Fit]  # for the cards of its family that it can speak for


class Cards:
    """Args:
    tell: Gets a card's name and a number of GPUs, or None for the command's own, before each run or plan for them.
    """

    def __init__(self, planner: Planner, machines: Sequence[Machine], tell: Callable[[str, int | None], None]) -> None:
        self._planner, self._machines, self._tell = planner, machines, tell
        self._shared: dict[tuple[int, int | None], _SharedRun | MemvizError] = {}  # by the family and the GPUs
        self._planners: dict[tuple[Machine, int | None], Planner] = {}
        self._plans: dict[tuple[Machine, int | None], Capture] = {}
        self._launched = planner.request.gpus

    def rows(self) -> list[CardRow]:
        """Raises the script's error if no card has a plan."""
        rows, errors = [], []
        for machine in self._machines:
            row = CardRow(machine.gpu.name, machine.gpu.capacity)
            try:
                self._fill(row, machine)
            except HostIsFull:
                raise
            except MemvizError as error:
                row.failure = cause_of(error)
                errors.append(error)
            rows.append(row)
        if len(errors) == len(rows):
            raise errors[-1]
        return rows

    def planner_for(self, machine: Machine, gpus: int | None = None) -> Planner:
        key = machine, gpus or self._launched
        return self._planners.setdefault(key, self._planner.for_another(machine=machine, gpus=key[1]))

    def plan(self, machine: Machine, gpus: int | None = None) -> Capture:
        """Returns that card's own plan."""
        key = machine, gpus or self._launched
        if key not in self._plans:
            self._tell(machine.gpu.name, gpus)
            self._plans[key] = self.planner_for(machine, gpus).plan()
        return self._plans[key]

    def plan_to_show(self, rows: Sequence[CardRow]) -> Capture:
        """Returns that of the smallest card which the job never fills, or else that of the largest."""
        planned = [machine for machine, row in zip(self._machines, rows, strict=True) if row.as_launched]
        planned.sort(key=lambda machine: machine.gpu.capacity)
        for machine in planned:
            own = self._plans.get((machine, self._launched))
            if own and _fit_of(own).verdict == "fits":
                return own
            shared = self._shared_run(machine, self._launched)
            if machine in shared.fits and shared.run.result.most_reserved <= _rooms(machine, shared.run)[0]:
                return self.planner_for(machine).plan_from(shared.run)
        return self.plan(planned[-1])

    def _fill(self, row: CardRow, machine: Machine) -> None:
        row.as_launched = self._fit(machine, self._launched)
        run = self._shared_run(machine, self._launched).run
        row.lacks_kernels = bool(of_kind(run.result.notes, NoteKind.LACKS_KERNELS))
        if run.capture and run.capture.setup.is_sharded:
            row.fewest = self._fewest(machine, row.as_launched, run)

    def _fit(self, machine: Machine, gpus: int | None) -> Fit:
        return self._shared_run(machine, gpus).fits.get(machine) or _fit_of(self.plan(machine, gpus))

    # ---- One run for a family

    def _shared_run(self, machine: Machine, gpus: int | None) -> _SharedRun:
        key = _family(machine), gpus
        if key not in self._shared:
            family = [each for each in self._machines if _family(each) == _family(machine)]
            try:
                self._shared[key] = self._run_for(sorted(family, key=lambda each: each.gpu.capacity), gpus)
            except MemvizError as error:
                self._shared[key] = error
        found = self._shared[key]
        if isinstance(found, MemvizError):
            raise found
        return found

    def _run_for(self, family: list[Machine], gpus: int | None) -> _SharedRun:
        smallest, largest = family[0], family[-1]
        self._tell(", ".join(machine.gpu.name for machine in family), gpus)
        run = self.planner_for(largest, gpus).run_without_a_limit()
        if run.result.ending != "planned":
            return _SharedRun(run, {})
        reserved = self._replays(run, family)
        if smallest is not largest and of_kind(run.result.notes, NoteKind.READS_THE_CARD):
            other = self.planner_for(smallest, gpus).run_without_a_limit()
            if other.result.most_reserved != run.result.most_reserved:
                debug.log("plan", "the script goes by the size of the card, so each card gets a plan of its own")
                return _SharedRun(run, {})
        fits = {machine: _replayed_fit(machine, run, reserved) for machine in family}
        return _SharedRun(run, {machine: fit for machine, fit in fits.items() if fit})

    def _replays(self, run: WorkerRun, family: list[Machine]) -> dict[int, int]:
        """Returns the most that torch reserves with each amount of room. It lacks those that cannot be told."""
        unlimited = run.result.most_reserved
        rooms = {room for machine in family for room in _rooms(machine, run)}
        found = {room: unlimited for room in rooms if room >= unlimited}
        tried = [unlimited + GIB, *(rooms - found.keys())]
        if len(tried) == 1:
            return found
        machine = replace(family[-1], gpu=replace(family[-1].gpu, capacity=tried[0]))
        request = replace(self._planner.request, command=[*_REPLAY, *map(str, tried)], machine=machine, stretches=True)
        workspace = self._planner.workspace
        if run_command(request, workspace, self._planner.tell) != 0:
            debug.log("plan", "the replay failed, so it is not used")
            return found
        replayed = json.loads((workspace.scratch / RUN_FOLDER / REPLAYS_FILE).read_text())
        if replayed[0] != unlimited:
            debug.log("plan", f"the replay reserves {replayed[0]} bytes and the run {unlimited}, so it is not used")
            return found
        return found | dict(zip(tried, replayed, strict=True))

    # ---- A sharded job

    def _fewest(self, machine: Machine, as_launched: Fit, run: WorkerRun) -> Fit | None:
        """Starts where the run's figures say that it fits. Each answer is then from a run on that many GPUs."""
        launched = as_launched.world_size
        sizes = sorted({*_WORLD_SIZES, launched})
        expected = (size for size in sizes if _expected_peak(run, size) <= _rooms(machine, run)[0])
        start = next(expected, None)
        if as_launched.verdict == "fits":
            start = min(start or launched, launched)
        if start is None:
            return None

        def fit_on(size: int) -> Fit | None:
            if size == launched:
                return as_launched
            try:
                fit = self._fit(machine, size)
            except HostIsFull:
                raise
            except MemvizError as error:
                debug.log("plan", f"there is no plan for {size} GPUs: {error}")
                return None
            return fit if fit.world_size == size else None  # the script may fix the number itself

        at = sizes.index(start)
        best = _first_that_fits(map(fit_on, sizes[at : at + 1 + _MAX_DOUBLINGS]))
        if as_launched.verdict == "fits" and (not best or best.world_size > launched):
            return as_launched
        if not best or best.world_size > start:
            return best
        for size in reversed(sizes[:at]):
            if _least_peak(run, size) > machine.gpu.capacity:
                break
            fewer = _first_that_fits(map(fit_on, [size]))
            if not fewer:
                break
            best = fewer
        return best


def _first_that_fits(fits: Iterator[Fit | None]) -> Fit | None:
    """Gives up at a number of GPUs that has no plan."""
    for fit in fits:
        if not fit or fit.verdict == "fits":
            return fit
    return None


def _peak_and_parts(run: WorkerRun) -> tuple[int, tuple[int, ...]]:
    assert run.capture
    worst = Job([run.capture]).worst
    assert worst
    return worst.held, worst.by_category


def _expected_peak(run: WorkerRun, world_size: int) -> float:
    """Takes the weights, their gradients and the optimizer's state to be divided among the ranks."""
    peak, parts = _peak_and_parts(run)
    sharded = parts[PARAMETERS] + parts[GRADIENTS] + parts[OPTIMIZER]
    return peak + sharded * (run.result.world_size / world_size - 1)


def _least_peak(run: WorkerRun, world_size: int) -> float:
    """Whatever else is sharded, a rank holds its share of the optimizer's state."""
    _, parts = _peak_and_parts(run)
    return parts[OPTIMIZER] * run.result.world_size / world_size


def _allowance(machine: Machine, run: WorkerRun) -> Allowance:
    return machine.allowance(run.result.communicators, uses_all_to_all=run.result.uses_all_to_all)


def _rooms(machine: Machine, run: WorkerRun) -> tuple[int, int]:
    """Returns what is left for torch with the high allowance, and with the low one."""
    allowance = _allowance(machine, run)
    return machine.gpu.capacity - allowance.high - run.result.workspace_doubt, machine.gpu.capacity - allowance.low


def _replayed_fit(machine: Machine, run: WorkerRun, reserved: dict[int, int]) -> Fit | None:
    """Returns None if only the card's own plan can tell."""
    safe, hopeful = _rooms(machine, run)
    if safe not in reserved or hopeful not in reserved:
        return None
    verdict: Verdict = "does_not_fit"
    room = hopeful
    if reserved[safe] <= safe:
        verdict, room = "fits", safe
    elif reserved[hopeful] <= hopeful:
        verdict = "tight"
    spare = room - reserved[room]
    if abs(spare) < run.result.largest_workspace:  # cuDNN may take another engine on this card
        return None
    return Fit(run.result.world_size, verdict, reserved[room], spare)


def _fit_of(capture: Capture) -> Fit:
    plan = capture.setup.plan
    assert plan and capture.setup.capacity_bytes
    spare = capture.setup.capacity_bytes - plan.allowance_bytes - plan.reserved_bytes
    return Fit(capture.world_size, plan.verdict, plan.reserved_bytes, spare)
