"""Which batches are traced, on tables of events. These need torch only to import the module.

Each word is a batch: `t` for training or `v` for validation, with its length. A `.` after it stands for an update, and
a `?` for one that a GradScaler skipped. The expected text has `T` for a batch that is traced as asked, `L` for one that
is traced in case it is the last, `X` for an extra one, and `-` for the others.
"""

import re

import numpy as np
import pytest

from lightning_memviz.capture.shapes import BatchShapes
from lightning_memviz.runtime.options import Options
from lightning_memviz.runtime.schedule import EXTRA_SECONDS, MAX_BATCHES_TO_FIRST_UPDATE, Decision, Schedule

LETTERS = {Decision.TRACE: "T", Decision.TRACE_IF_LAST: "L", Decision.EXTRA: "X", None: "-"}


class Outlook:
    def __init__(self, is_last=None, left=None):
        self.is_last_of_step, self.batches_left = lambda: is_last, lambda batch_idx: left

    def has_another_epoch(self, batches_left):
        return False


def schedule(trace_steps=2, every=None):
    return Schedule(Options(None, trace_steps, every, None, False))


def play(schedule, batches, outlook=None):
    letters = ""
    for index, (kind, length, update) in enumerate(re.findall(r"([tv])(\d+)([.?]?)", batches)):
        stage, shapes = {"t": "train", "v": "validate"}[kind], BatchShapes.of(np.empty(int(length)))
        decision = schedule.decide(stage, index, shapes, outlook or Outlook())
        if decision:
            schedule.note_traced(stage, shapes)
        schedule.finish_batch(stage, updated=bool(update), update_was_skipped=update == "?")
        letters += LETTERS[decision]
    return letters


@pytest.mark.parametrize(
    ("options", "batches", "expected"),
    [
        ({}, "t8. t8. t8. t8.", "TT--"),
        ({"trace_steps": 0}, "t8. t9. v8", "---"),
        ({"every": 3}, "t8. " * 7, "TT-T--T"),
        ({}, "t8. t8. v8 v8 v8 v9", "TTTT-X"),
        ({}, "t8. t8. t9. t9. t7.", "TTX--"),
        ({}, "t9. t8. t9.", "TTX"),  # the first step had no optimizer state
        ({}, "t8 t8. t8 t8. t8 t8.", "TTTT--"),
        ({}, "t9 t8. t9 t8. t8 t9.", "TTTT-X"),  # the later batch runs beside gradients
        ({}, "t8? t8? t8? t8. t8. t8.", "TTTTT-"),
        ({"trace_steps": 1}, "t8 " * 10 + "t8. t8.", "TTTTTTTTLLL-"),
    ],
)
def test_the_traced_batches(options, batches, expected):
    assert play(schedule(**options), batches) == expected


@pytest.mark.parametrize(("is_last", "expected"), [(True, "T"), (False, "-")])
def test_of_a_long_step_only_the_last_batch_is_added(is_last, expected):
    assert play(schedule(), "t8 " * 9, Outlook(is_last=is_last)) == "T" * 8 + expected


def test_with_no_time_left_only_a_jump_or_the_end_of_the_data_is_traced():
    spent = schedule()
    play(spent, "t100. t100.")
    spent.note_extra_cost(100 * EXTRA_SECONDS)
    assert play(spent, "t110. t200. t210.") == "-X-" and str(spent.larger_untraced()["train"]) == "[210]"
    assert play(spent, "t220.", Outlook(left=0)) == "X" and not spent.larger_untraced()


def test_while_memory_grows_the_traces_thin_out():
    growing = schedule()
    play(growing, "t8. " * 8)
    growing.memory_grows = True
    assert play(growing, "t8. " * 10) == "X-X--X---X"


def test_a_request_waits_for_the_start_of_a_step():
    asked = schedule()
    play(asked, "t8 t8. t8 t8. t8")
    assert not asked.trace_next("train") and play(asked, "t8.") == "-"
    assert asked.trace_next("train") and play(asked, "t8 t8. t8") == "TT-"


def test_where_no_update_is_seen_each_batch_becomes_a_step():
    blind = schedule()
    play(blind, "t8 " * (MAX_BATCHES_TO_FIRST_UPDATE + 2))
    assert blind.step == MAX_BATCHES_TO_FIRST_UPDATE + 2


def test_the_log_says_why(monkeypatch, capsys):
    play(schedule(), "t8.")
    assert not capsys.readouterr().err
    monkeypatch.setenv("LIGHTNING_MEMVIZ_DEBUG", "1")
    play(schedule(), "t8. t8. t8. t9.")
    reasons = [line.partition("because ")[2] for line in capsys.readouterr().err.splitlines()]
    assert reasons == ["it is among the first (trace_steps)"] * 2 + ["it may set a new peak, with the shapes [9]"]
