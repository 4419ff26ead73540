"""One of each kind of finding that a capture stores, a failure and a plan, with every figure set."""

from helpers import MIB
from helpers.tables import Row, capture_of, table
from lightning_memviz.model import findings as kinds
from lightning_memviz.model.failure import FailedAllocation, Failure, HeldSummary, IdleMemory, LikeTensors, TracedPeak
from lightning_memviz.model.gaps import Gap, GapKind
from lightning_memviz.model.notes import Note, NoteKind
from lightning_memviz.model.plan import Allowance, DataScan, Edit, Fix, Plan
from lightning_memviz.model.position import Position, Shape

KEPT, LEFT = kinds.Kept(96 * MIB, graph=64 * MIB), kinds.TimeLeft(1200, 600.0)
DETAILS = [
    ("leak", kinds.HolderLeak('seen["a. b"]', "train", MIB, KEPT, LEFT)),
    ("leak", kinds.GraphLeak("total", "train")),
    ("leak", kinds.DeviceLeak("cuda:0", "validate", MIB, 96 * MIB, "model.py:7", LEFT)),
    ("pile_up", kinds.PileUp("outputs", "predict", MIB, KEPT, 96, 4, 100 * MIB, is_predictions=True)),
    ("host_growth", kinds.ProcessGrowth(96 * MIB, 96, MIB, buffers=kinds.BufferPile("FRAMES", 96, 90 * MIB))),
    ("host_growth", kinds.WorkerGrowth(96 * MIB, 96, MIB, by_copy_on_read=False)),
    ("leftover", kinds.Unused("variable", 30 * MIB, "cpu", 30 * MIB, "checkpoint", ["dict"])),
    ("garbage", kinds.Verbatim(["It was said so.", "And so."])),
]
ALLOCATION = FailedAllocation("cuda:0", 700 * MIB, 500 * MIB, "forward", "net.2", "model.py:7: x @ x.T", "Net.step")
FAILURE = Failure(
    0,
    ALLOCATION,
    Position("train", 5, batch_idx=11, shapes=(Shape(None, (16, 32)),)),
    HeldSummary(
        True,
        [("activations", 60 * MIB), ("retained", 4 * MIB)],
        [("net.2", 60 * MIB), ("", 4 * MIB)],
        [("bank", 4 * MIB)],
        [LikeTensors(2, "float32", "[16, 8]", 60 * MIB, "mm", "/project/model.py:7")],
    ),
    TracedPeak(Position("train", 2, batch_size=16), 50 * MIB),
    IdleMemory(300 * MIB, 500 * MIB, is_to_blame=True, expandable_segments=False),
)
NOTES = [
    Note(NoteKind.DISCARDED_FILE, "/project/last.ckpt"),
    Note(NoteKind.DROPPED_UPLOAD, "hub"),
    Note(NoteKind.REFUSED_WRITE, "/data/huge.h5"),
    Note(NoteKind.VALUE_READ, "guess", line="model.py:9"),
]
FIX = Fix([Edit("checkpointing", "code", 2)], [], 3, True, MIB, 2**28, 2**29, [2**28], 1, "plan/fixed")


def capture_with_every_kind():
    allowance, scans = Allowance(2**29, 2**30, "estimate"), [DataScan("train", 9, 9, shapes_vary=True)]
    plan = Plan("H100", False, 2**30, 2**29, NOTES, FIX, allowance=allowance, failed_allocation=ALLOCATION, scans=scans)
    capture = capture_of(table("forward", Row(1, "parameters")), plan=plan)
    capture.findings = [kinds.Finding(code, 0, str(at), MIB, each) for at, (code, each) in enumerate(DETAILS)]
    capture.failures = [FAILURE]
    capture.note_gap(Gap(GapKind.VERBATIM, "net", ("Its layers were not measured.",)))
    return capture
