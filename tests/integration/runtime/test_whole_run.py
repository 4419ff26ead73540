"""With default arguments, the headline is the peak of the whole run."""

import json

import pytest
import torch
from helpers import MIB
from helpers.jobs import whole_runs
from helpers.jobs.whole_runs import lengths
from helpers.profiles import findings, held
from helpers.training import Lit, data, fit, mlp
from lightning.pytorch import Callback
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.data import DataLoader

from lightning_memviz import MemoryProfiler, MemoryVizCallback
from lightning_memviz.cli import main
from lightning_memviz.model.units import format_size


@pytest.fixture(scope="module")
def truth(with_oracle, tmp_path_factory):
    return json.loads(with_oracle(whole_runs.__file__, cwd=tmp_path_factory.mktemp("truth")).stdout)


@pytest.mark.parametrize("name", whole_runs.RUNS)
def test_the_peak_is_the_whole_runs(name, truth):
    whole_runs.run(name, callback := MemoryVizCallback(verbose=False))
    assert callback.profile.peak_bytes == pytest.approx(truth[name], rel=0.02)
    assert main(["check", callback.dirpath, "--max-peak", str(int(0.9 * truth[name]))]) == 1
    assert not findings(callback.profile, "not_measured")


def run(shapes, **viz):
    setup = lengths(shapes)
    return fit(setup.model, setup.loader, viz=viz)


def test_only_batches_that_are_larger_in_some_dimension_are_traced():
    shapes = [(4, 8)] * 3 + [(4, 7), (2, 9), (2, 8), (5, 2), (4, 9), (3, 9)]
    assert list(run(shapes).profile.batches.shapes) == [
        f"[{rows}, {length}, 32]" for rows, length in [(4, 8)] * 3 + [(2, 9), (5, 2), (4, 9)]
    ]


@pytest.fixture
def no_time_left(monkeypatch):
    for name in ("EXTRA_SECONDS", "EXTRA_SHARE"):
        monkeypatch.setattr(f"lightning_memviz.runtime.schedule.{name}", 0)


def test_without_time_left_jumps_and_the_end_of_a_rise_are_still_traced(no_time_left):
    profile = run([(1, length) for length in range(100, 141)]).profile
    assert list(profile.batches.shapes) == [f"[1, {length}, 32]" for length in (100, 101, 102, 128, 139, 140)]
    assert profile.findings.empty


def test_larger_batches_that_were_not_traced_are_named(no_time_left, capsys):
    callback = run([(1, 100)] * 3 + [(1, 110), (1, 120), (1, 105)] + [(1, 100)] * 3)
    (finding,) = findings(callback.profile, "not_measured")
    assert "[1, 120, 32] in train" in finding.message
    assert main(["check", callback.dirpath, "--max-peak", "1GiB"]) == 0 and finding.message in capsys.readouterr().out


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x.numpy(),
        lambda x: torch.nested.nested_tensor([x[:1], x], layout=torch.jagged),
        lambda x: [x if index == 40 else x[:1] for index in range(64)],
    ],
)
def test_a_larger_batch_is_seen_in_any_form(wrap):
    class Ignoring(Lit):
        def loss(self, batch):
            return super().loss([torch.ones(4, 32)])

    loader = DataLoader([4] * 5 + [9, 4], None, collate_fn=lambda rows: wrap(torch.ones(rows, 2)))
    assert list(fit(Ignoring(), loader).profile.batches.batch_idx) == [0, 1, 2, 5]


def test_a_shape_is_traced_again_beside_accumulated_gradients():
    setup = lengths([(1, 8)] * 6 + [(1, 9), (1, 8), (1, 8), (1, 9), (1, 9), (1, 9)])
    assert list(fit(setup.model, setup.loader, accumulate_grad_batches=2).profile.batches.batch_idx) == [*range(7), 9]


@pytest.mark.parametrize("options", [{}, {"max_steps": 4}])
def test_the_epoch_end_of_an_earlier_callback_is_traced(options):
    class Earlier(Callback):
        def on_train_epoch_end(self, *args):
            torch.ones(16 * MIB)

    assert fit(callbacks=[Earlier()], **options).profile.peak_bytes > 64 * MIB


def test_an_epoch_end_that_is_too_long_to_trace_is_named(monkeypatch):
    class Long(Lit):
        def on_train_epoch_end(self):
            for _ in range(1000):
                torch.ones(1)

    monkeypatch.setattr("lightning_memviz.capture.sources.base.MAX_EVENTS", 1000)
    assert "end of an epoch was not measured" in findings(fit(Long()).profile, "not_measured")[0].message


def test_tracing_stops_one_step_after_the_first_real_update():
    whole_runs.run("fp16", callback := MemoryVizCallback(verbose=False))
    profile = callback.profile
    has_state = [held(profile, trace=trace, category="optimizer") > 0 for trace in profile.batches.trace]
    assert len(has_state) > 4 and has_state == [False] * (len(has_state) - 2) + [True, True]


def test_the_summary_is_printed_again_when_the_peak_has_risen(capsys):
    profile = run([(2, 32)] * 5 + [(2, 700)], verbose=True).profile
    first, second = capsys.readouterr().err.split("The peak has risen")
    assert "step 1," in first and profile.summary() in second and format_size(profile.peak_bytes) in second


def keep_in_optimizer(model, optimizer, tensor):
    optimizer.slow = {"weights": [tensor]}


def keep_in_state(model, optimizer, tensor):
    optimizer.state[model.net[0].weight]["factors"] = {"left": tensor}


def keep_on_parameter(model, optimizer, tensor):
    model.net[0].weight.main_grad = tensor


@pytest.mark.parametrize(
    ("keep", "row"),
    [
        (keep_in_optimizer, ("", "optimizer", 'SGD.slow["weights"]')),
        (keep_in_state, ("net.0", "optimizer", "weight.factors")),
        (keep_on_parameter, ("net.0", "retained", "weight.main_grad")),
    ],
)
def test_tensors_on_an_optimizer_or_a_parameter_are_found(keep, row):
    model = Lit()
    optimizer = torch.optim.SGD(model.parameters())
    keep(model, optimizer, torch.ones(MIB))
    model.configure_optimizers = lambda: optimizer
    profile = fit(model, data()).profile
    assert held(profile, **dict(zip(("layer", "category", "tensor"), row, strict=True))) == 4 * MIB < profile.peak_bytes


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")])
def test_fake_tensors_have_no_peak(mode):
    with mode():
        model = mlp(32, 64, 8)
        with MemoryProfiler(model, verbose=False) as profiler:
            model(torch.ones(4, 32)).sum().backward()
            profiler.step()
    assert profiler.profile.peak_bytes is None and "fake" in findings(profiler.profile, "not_measured")[0].message
