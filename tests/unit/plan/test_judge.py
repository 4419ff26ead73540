"""Which change is blamed for a difference, on trainings that are written out by hand."""

import pytest

from lightning_memviz.changes.free_gradients import FreeGradientsEarly
from lightning_memviz.changes.fused_optimizer import FusedOptimizer
from lightning_memviz.changes.sharding import ShardEachBlock
from lightning_memviz.changes.smaller_batch import SmallerBatch
from lightning_memviz.model.differences import Altered
from lightning_memviz.model.script import Script, Site
from lightning_memviz.plan.fix.checks.source import against_accumulation
from lightning_memviz.plan.fix.judge import Judge
from lightning_memviz.plan.training import RecordedBatch, Training, Update, WeightGroup

CHANGES = [FusedOptimizer(["Adam"]), FreeGradientsEarly(), ShardEachBlock(2, 1)]


def training(*, decayed):
    groups = [WeightGroup(decayed, {"weight_decay": "0.1"})]
    return Training([Update("Adam", groups, [], 1, False, 0, [], [RecordedBatch()], {})])


@pytest.mark.parametrize("culprit", ["fused_optimizer", "sharding", None])
def test_of_two_suspects_only_the_one_that_empties_a_group_is_blamed(culprit):
    def training_with(changes):
        return training(decayed=() if culprit in [each.name for each in changes] else ("weight",))

    verdicts = Judge(Script(), training_with).verdicts(CHANGES)
    expected = {culprit: Altered.GROUPS} if culprit else {}
    assert {name: each.kind for name, each in verdicts.items()} == expected


def test_nothing_is_called_safe_if_a_run_has_failed():
    verdicts = Judge(Script(), lambda changes: None if changes else training(decayed=())).verdicts(CHANGES)
    assert [each.kind for each in verdicts.values()] == [Altered.UNCHECKED] * 3


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("torch.save(model.state_dict(), 'last.pt')", Altered.SAVED_FILES),
        ("torch.save(list(model.state_dict().values()), 'last.pt')", Altered.SAVED_FILES),
        ("model.module.config", Altered.SAVED_FILES),
        ("if rank == 0:\n    evaluate(model)", Altered.ONE_RANK),
        ("if rank == 0:\n    print(model)", None),
        ("torch.save(get_model_state_dict(model), 'last.pt')", None),
    ],
)
def test_sharding_is_not_safe_where_later_code_needs_the_whole_model(source, kind, tmp_path):
    (tmp_path / "job.py").write_text(source)
    judge = Judge(Script(files=[str(tmp_path / "job.py")]), lambda changes: training(decayed=()))
    assert [each.kind for each in judge.verdicts(CHANGES[2:]).values()] == ([kind] if kind else [])


def test_a_smaller_batch_is_not_judged_by_samples_that_no_loader_has_shown():
    judge = Judge(Script(), lambda changes: training(decayed=()))
    assert [each.kind for each in judge.verdicts([SmallerBatch(4, 2)]).values()] == [Altered.UNKNOWN_DATA]


@pytest.mark.parametrize(
    ("loop", "ends_sooner"),
    [
        ("for at in range(steps):\n  loss.backward()", True),
        ("while at < steps:\n  loss.backward()", True),
        ("for at, batch in enumerate(loader):\n  if at == steps: break", True),
        ("for at, batch in enumerate(loader):\n  if updates == steps: break", False),
        ("for at in range(steps):\n  for part in range(parts): loss.backward()", False),
    ],
)
def test_a_loop_that_counts_batches_would_make_fewer_updates(loop, ends_sooner, tmp_path):
    (tmp_path / "job.py").write_text(f"for epoch in range(9):\n {loop}\n  optimizer.step()")
    script = Script(updates=[Site(str(tmp_path / "job.py"), 4)])
    assert bool(list(against_accumulation(script))) == ends_sooner
