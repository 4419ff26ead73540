"""The search for the fewest GPUs. The planner is a fake, whose job holds 64 GiB that are sharded and 6 that are not."""

from dataclasses import dataclass, replace

import pytest
from helpers.tables import Row, capture_of, table

from lightning_memviz.model.plan import Allowance, Plan
from lightning_memviz.plan.cards import Cards
from lightning_memviz.plan.gpus import find_gpu
from lightning_memviz.plan.launch import WorkerRun
from lightning_memviz.plan.machine import Machine
from lightning_memviz.plan.protocol import Request, Result
from lightning_memviz.report.sentences import cards as words

GIB = 2**30


@dataclass
class FakePlanner:
    request: Request
    launched: int
    is_fixed: bool  # the script names its number of GPUs itself
    runs: list

    def for_another(self, **changes):
        return replace(self, request=replace(self.request, **changes))

    def run_without_a_limit(self):
        ranks = self.launched if self.is_fixed else self.request.gpus or self.launched
        self.runs.append(ranks)
        capture = capture_of(table("forward", Row(64 * 1024 // ranks, "optimizer"), Row(6 * 1024, "activations")))
        capture.world_size, capture.setup.is_sharded = ranks, True
        # It has not ended as planned, so nothing is replayed.
        return WorkerRun(Result("out of memory", world_size=ranks, most_reserved=(64 // ranks + 6) * GIB), capture)

    def plan(self):
        run, capacity = self.run_without_a_limit(), self.request.machine.gpu.capacity
        reserved = run.result.most_reserved
        run.capture.setup.capacity_bytes = capacity
        run.capture.setup.plan = Plan("card", reserved <= capacity, reserved, 0)
        return run.capture


def rows_for(gibs, launched, is_fixed=False):
    machines = [
        Machine(replace(find_gpu("L4"), name=f"{gib}", capacity=gib * GIB), Allowance(0, 0, "option")) for gib in gibs
    ]
    planner = FakePlanner(Request([], None, machines[0], 0), launched, is_fixed, [])
    return Cards(planner, machines, lambda *args: None).rows(), planner.runs


@pytest.mark.parametrize("launched", [1, 6, 64])
def test_the_fewest_gpus_do_not_depend_on_the_number_that_was_launched(launched):
    rows, runs = rows_for([5, 9, 15, 24, 80], launched)
    assert [row.fewest and row.fewest.world_size for row in rows] == [None, 32, 8, 4, 1]
    assert max(runs) <= 64


def test_a_script_that_fixes_its_number_of_gpus_gets_no_other():
    (small, large), _ = rows_for([15, 80], 4, is_fixed=True)
    assert (small.fewest, large.fewest.world_size) == (None, 4)


def test_the_table():
    rows, _ = rows_for([5, 15], 2)
    assert words.table(rows, is_sharded=True) == [
        "card     memory  verdict        room left  fewest GPUs that fit",
        "5      5.00 GiB  does not fit  -33.00 GiB  none was found",
        "15    15.00 GiB  does not fit  -23.00 GiB  8, with 1.00 GiB left",
    ]
