"""Each saving's rule, on a table whose peaks can be added up by hand."""

import pytest
from helpers import MIB
from helpers.tables import END, Row, capture_of, job_of, table

from lightning_memviz.findings import diagnose
from lightning_memviz.findings.budget import reach
from lightning_memviz.model.capture import KeptView
from lightning_memviz.model.job import Job
from lightning_memviz.report.sentences import messages

WEIGHTS = Row(100, "parameters", layer="net", tensor="weight")


def saved(job, code):
    """In MiB, or None if the rule finds nothing."""
    return next((each.bytes / MIB for each in diagnose(job) if each.code == code), None)


def said(job, code):
    return next(each.text for each in messages(job) if each.code == code)


def with_old_gradients(freed_at, activations=60):
    rows = Row(100, "gradients", 0, freed_at), Row(activations, "activations", 1, 3), Row(100, "gradients", 4)
    return table("forward forward other backward backward", WEIGHTS, *rows)


def test_freeing_gradients_saves_until_the_peak_moves_to_backward():
    job = job_of(with_old_gradients(freed_at=2))
    assert saved(job, "stale_gradients") == 260 - 200
    assert said(job, "stale_gradients").endswith("That would save 60.0 MiB, 23% of the peak.")


def test_gradients_that_accumulate_are_not_stale():
    assert saved(job_of(with_old_gradients(freed_at=4)), "stale_gradients") is None


@pytest.mark.parametrize(("activations", "expected"), [(10, None), (11, 11)])
def test_a_saving_must_be_a_twentieth_of_the_peak(activations, expected):
    assert saved(job_of(with_old_gradients(2, activations)), "stale_gradients") == expected


def test_a_saving_ends_at_the_peak_of_another_batch():
    other = table("forward forward", WEIGHTS, Row(140, "activations", 1))
    assert saved(job_of(with_old_gradients(2), other), "stale_gradients") == 260 - 240


@pytest.mark.parametrize(("unfused", "expected"), [(["Adam", "SGD", "Adam"], 180 - 130), ([], None)])
def test_a_fused_optimizer_saves_only_the_scratch_of_the_update(unfused, expected):
    rows = Row(30, "temporaries", 1, 2), Row(80, "temporaries", 3, 4)
    job = job_of(table("forward backward backward optimizer other", WEIGHTS, *rows), unfused_optimizers=unfused)
    assert saved(job, "optimizer_temporaries") == expected
    assert not expected or "Pass fused=True to Adam. Pass fused=True to SGD." in said(job, "optimizer_temporaries")


@pytest.mark.parametrize(("copies", "expected"), [(True, 50), (False, None)])
def test_as_views_of_the_buckets_only_one_layers_gradient_is_held_at_a_time(copies, expected):
    rows = Row(100, "communication", tensor="buckets"), Row(50, "gradients", 1), Row(50, "gradients", 2)
    job = job_of(table("forward backward:b backward:a optimizer", WEIGHTS, *rows), ddp_copies_gradients=copies)
    assert saved(job, "ddp_bucket_copy") == expected


@pytest.mark.parametrize(("trained", "expected"), [(250, 400 - 100), (501, None)])
def test_buckets_shrink_to_the_models_size(trained, expected):
    buckets = table("forward", WEIGHTS, Row(400, "communication", tensor="buckets"))
    assert saved(job_of(buckets, bucket_elements=1000, trained_elements=trained), "oversized_buckets") == expected


def test_a_frozen_teacher_loses_its_gradients_and_the_student_keeps_its_own():
    rows = Row(40, "gradients", layer="teacher.0"), Row(20, "gradients", layer="student")
    step = table("forward backward", WEIGHTS, *rows)
    assert saved(job_of(step, untrained_layers=["teacher"]), "unused_gradients") == 40
    assert saved(job_of(step), "unused_gradients") is None


@pytest.mark.parametrize(("copies", "expected"), [(4, 3 * 20), (2, None)])
def test_one_cast_of_a_weight_is_enough(copies, expected):
    weight = Row(40, "parameters", layer="cell", tensor="weight", shape="[8, 8]")
    casts = [Row(20, "activations", 1 + n, 5, "cell", op="to_copy", shape="[8, 8]") for n in range(copies)]
    job = job_of(table("forward " * 5 + "backward", weight, *casts))
    assert saved(job, "repeated_casts") == expected
    assert not expected or said(job, "repeated_casts").startswith("Backward keeps 4 cast copies of cell.weight, ")


@pytest.mark.parametrize(("shape", "expected"), [("[2, 64, 64]", 2 * 30), ("[2, 63, 63]", None), ("[2, 65, 64]", None)])
def test_fused_attention_makes_neither_the_scores_nor_their_softmax(shape, expected):
    softmax = Row(30, "activations", 2, 3, "attention", op="softmax", shape=shape, source="/a/model.py:7")
    job = job_of(table("forward forward forward backward", WEIGHTS, Row(30, "temporaries", 1, 3, "attention"), softmax))
    assert saved(job, "attention_matrices") == expected
    assert not expected or f"keeps its {shape} matrices at model.py:7," in said(job, "attention_matrices")


@pytest.mark.parametrize(("classes", "expected"), [(1000, 2 * (80 - 10)), (999, None)])
def test_chunks_leave_an_eighth_of_the_logits_and_their_copies(classes, expected):
    logits = Row(80, "activations", 1, 3, op="addmm", shape=f"[64, {classes}]", dtype="float32")
    rows = logits, logits._replace(op="log_softmax", allocated_at=2)
    assert saved(job_of(table("forward forward forward backward", WEIGHTS, *rows)), "large_logits") == expected


@pytest.mark.parametrize(("is_from_before_the_run", "expected"), [(False, 64 - 1), (True, None)])
def test_a_clone_of_a_view_lets_its_storage_go(is_from_before_the_run, expected):
    kept = Row(64, "retained", 0, 2, tensor="first")
    first = table("forward forward backward", WEIGHTS, *[kept] * is_from_before_the_run)
    later = table("forward forward backward", WEIGHTS, kept)
    assert saved(job_of(first, later, kept_views=[KeptView("", "first", MIB, 64 * MIB)]), "kept_view") == expected


def stack(depth=4):
    """Each block saves 30 MiB inside it, and then makes a result of 10 that the next one saves. A loss follows."""
    forward = [f"forward:blocks.{n}{part}" for n in range(depth) for part in (".up", "")]
    backward = [f"backward:blocks.{n}{part}" for n in reversed(range(depth)) for part in ("", ".up")]
    last, rows = 4 * depth + 1, []
    for n in range(depth):
        rows.append(Row(30, "activations", 2 * n + 1, last - 2 * n, f"blocks.{n}.up"))
        rows.append(Row(10, "activations", 2 * n + 2, last - 2 * n - 1, f"blocks.{n}"))
    return table(" ".join(["forward", *forward, "forward", *backward]), WEIGHTS, *rows)


def test_checkpointing_keeps_each_blocks_result_and_the_inside_of_one():
    job = job_of(stack())
    assert saved(job, "activations_dominate") == 4 * (30 + 10) - (4 * 10 + 30)
    assert "Run each of blocks.* (4 of them) through torch.utils.checkpoint." in said(job, "activations_dominate")
    assert saved(job_of(stack(), stage="validate"), "activations_dominate") is None


def test_checkpointing_that_is_idle_is_named_instead():
    assert "switched on in blocks, but" in said(job_of(stack(), idle_checkpointing=["blocks"]), "activations_dominate")


SHARDING = ("sharding", "more_gpus")


def two_peaks():
    """300 MiB in forward with the old gradients, and 280 in the update."""
    rows = [Row(100, "gradients", 0, 2), Row(100, "activations", 1, 3), Row(100, "gradients", 3, END)]
    step = table("forward forward other backward optimizer", WEIGHTS, *rows, Row(80, "temporaries", 4))
    return job_of(step, unfused_optimizers=["Adam"], batch_size=8)


@pytest.mark.parametrize(
    ("budget", "steps"),
    [(300, []), (280, [("stale_gradients", 280)]), (200, [("stale_gradients", 280), ("optimizer_temporaries", 200)])],
)
def test_a_budget_takes_no_more_changes_than_it_needs(budget, steps):
    way = reach(two_peaks(), budget * MIB)
    assert [(step.change.code, step.peak_bytes / MIB) for step in way.steps] == steps
    assert way.is_reached and not way.estimates


def test_below_the_floor_larger_changes_are_estimated():
    way = reach(two_peaks(), 110 * MIB)
    assert (way.floor_bytes, way.state_bytes, way.is_reached) == (200 * MIB, 200 * MIB, False)
    estimates = {each.change.name: each for each in way.estimates}
    assert estimates["lower_precision"].peak_bytes == 200 * MIB / 2
    assert "more_gpus" not in estimates, "with no blocks, FSDP would gather all the weights and their gradients"


@pytest.mark.parametrize(("world_size", "gpus"), [(1, 8), (8, 8), (16, 16)])
def test_sharding_is_never_advised_over_fewer_gpus_than_the_job_has(world_size, gpus):
    """Two of 32 blocks are gathered with their gradients, which is 40 MiB. The rest is an eighth of 640 MiB."""
    rows = [Row(10, category, layer=f"blocks.{at}") for at in range(32) for category in ("parameters", "optimizer")]
    job = job_of(table("forward", *rows))
    job.captures[0].world_size = world_size
    advised = [each for each in reach(Job(job.captures), 120 * MIB).estimates if each.change.name in SHARDING]
    assert [(each.change.number, each.peak_bytes / MIB) for each in advised] == [(gpus, 640 / gpus + 40)]


def test_a_large_share_is_named_unless_a_saving_explains_it():
    masks = [Row(40, "buffers", layer=f"blocks.{at}", tensor="mask", shape="[9]", dtype="int64") for at in range(3)]
    said_of_it = said(job_of(table("forward", WEIGHTS, *masks)), "large_share")
    assert said_of_it.startswith("blocks.*.mask takes 120.0 MiB, 55% of the peak: 3 x int64 [9]. Much of it is int64")
    line = Row(100, "temporaries", 1, 2, shape="[9]", source="model.py:7")
    assert saved(job_of(table("forward forward forward", WEIGHTS, line)), "large_share") == 100
    repeated = job_of(
        table("forward forward forward", WEIGHTS, line._replace(op="input of gather", code="i.repeat(1, 9)"))
    )
    assert saved(repeated, "repeated_copies") == 100 and not saved(repeated, "large_share")


def test_only_a_batch_with_no_backward_to_come_has_a_needless_graph():
    rows = [Row(50, "activations", at, END, f"net.{at}", needed="no", holder="autograd graph") for at in range(1, 6)]
    step = table("forward forward:net.1 forward:net.2 forward:net.3 forward:net.4 forward:net.5", WEIGHTS, *rows)
    assert saved(job_of(step, stage="validate"), "needless_graph") == 150 and not saved(job_of(step), "needless_graph")


def test_no_saving_rests_on_the_end_of_an_epoch():
    def with_an_end(held):
        step = table("forward optimizer other", Row(100, "parameters"), Row(100, "temporaries", 1, 2))
        capture = capture_of(step, table("optimizer", Row(100, "parameters"), Row(held, "temporaries")))
        capture.setup.unfused_optimizers = capture.setup.optimizers = ["Adam"]
        capture.traces[1].position.stage = "train_epoch_end"
        return Job([capture], whole=False)

    assert [each.bytes for each in diagnose(with_an_end(0)) if each.code == "optimizer_temporaries"] == [100 * MIB]
    assert not [each for each in diagnose(with_an_end(150)) if each.code == "optimizer_temporaries"]
    assert reach(with_an_end(150), 120 * MIB).floor_bytes == 250 * MIB
