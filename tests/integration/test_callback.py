"""The callback as users meet it: arguments, files, the summary, and which batches it traces."""

import gc
import json
import pickle
import weakref
from pathlib import Path

import fsspec
import pandas as pd
import pytest
import pytorch_lightning
import torch
from helpers.jobs.setups import Raw
from helpers.processes import run_python
from helpers.profiles import findings, held
from helpers.training import QUIET, Lit, data, fit, mlp, no_trace_of_us, trainer
from lightning.pytorch import Callback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_memviz import MemoryVizCallback, load

TABLES = ("batches", "layers", "allocations", "timeline", "history", "findings")
COLUMNS = {
    "batches": "rank device trace stage epoch step batch_idx batch_size start_bytes peak_bytes end_bytes peak_phase "
    "peak_layer",
    "layers": "rank device trace layer category tensor at_peak_bytes max_bytes",
    "allocations": "rank device trace layer category tensor bytes op shape dtype source",
    "timeline": "rank device trace time_us phase layer category bytes",
    "history": "rank device stage step allocated_bytes reserved_bytes host_rss_bytes",
    "findings": "code rank location bytes message",
}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        {"dirpath": 3},
        {"dirpath": ""},
        {"trace_steps": -1},
        {"trace_steps": 1.5},
        {"trace_steps": True},
        {"trace_steps": None},
        {"trace_every_n_steps": 0},
        {"log_every_n_steps": "often"},
        {"verbose": "no"},
    ],
)
def test_a_bad_argument_fails_at_once_by_name(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        MemoryVizCallback(**arguments)


def test_files_land_in_the_loggers_folder_and_load_again(tmp_path, recwarn):
    callback = fit(logger=CSVLogger("logs"), log_every_n_steps=1)
    folder = tmp_path / "logs/lightning_logs/version_0/memviz"
    assert callback.dirpath == str(folder)
    expected = {"report.html", "memory.log", "rank0.memviz.json.gz", *(f"{table}.csv" for table in TABLES)}
    assert {path.name for path in folder.glob("[!.]*")} == expected
    assert not [each for each in recwarn if "not empty" in str(each.message)]
    for table in TABLES:
        live = getattr(callback.profile, table)
        assert list(live.columns[: len(COLUMNS[table].split())]) == COLUMNS[table].split()
        pd.testing.assert_frame_equal(getattr(load(folder), table), live)
        assert pd.read_csv(folder / f"{table}.csv").shape == live.shape
    assert list(pd.read_csv(folder / "layers.csv").at_peak_bytes) == list(callback.profile.layers.at_peak_bytes)


@pytest.mark.slow
def test_summary_is_short_printed_once_and_alone(tmp_path):
    """In its own process, because Kineto reads its log level only once."""
    script = """
from helpers.training import *
many_old_blocks = nn.Sequential(*(nn.Linear(32, 32) for _ in range(600)))  # torch warns at every 1000th
fit(Lit(many_old_blocks), data(batches=8), data(), viz={"verbose": True, "trace_every_n_steps": 6})
"""
    done = run_python("-c", script)
    err = done.stderr
    assert err.count("lightning_memviz: peak") == 1 and not done.stdout
    summary, report = err.partition("lightning_memviz: peak")[2].split("Report: ")
    assert len(summary.splitlines()) <= 21
    assert report.startswith(f"{tmp_path}/memviz/report.html")
    assert "USDT" not in err and "CPUAllocator" not in err and "STAGE" not in err


def test_silent_when_asked(capfd):
    fit()
    assert "lightning_memviz" not in "".join(capfd.readouterr())


def test_profile_is_there_before_during_and_after():
    callback, seen = MemoryVizCallback(verbose=False), []

    class Peek(Callback):
        def on_train_batch_end(self, *args):
            seen.append((len(callback.profile.batches), len(load(callback.dirpath).batches)))

    assert callback.dirpath is None and all(getattr(callback.profile, table).empty for table in TABLES)
    trainer(callback, Peek()).fit(Lit(), data())
    assert seen == [(1, 1), (2, 2), (3, 3), (3, 3)]


def test_nothing_is_in_place_outside_traced_batches():
    clean = []

    class Watched(Lit):
        def training_step(self, batch):
            hooked = any(module._forward_hooks or module._forward_pre_hooks for module in self.modules())
            clean.append(no_trace_of_us() and not hooked)
            return self.loss(batch)

    fit(Watched(), data(batches=6), viz={"trace_steps": 2, "trace_every_n_steps": 4})
    assert clean == [False, False, True, True, False, True]
    assert no_trace_of_us()


def test_no_tracing_when_asked_for_none():
    profile = fit(validation=data(), viz={"trace_steps": 0, "log_every_n_steps": 2}).profile
    assert profile.batches.empty and profile.peak_bytes is None
    assert profile.history[["stage", "step"]].values.tolist() == [["train", 1], ["train", 3], *[["validate", 4]] * 2]


@pytest.mark.parametrize("manual", [False, True])
def test_a_long_step_is_traced_up_to_the_cap_and_at_its_end(manual):
    model, options = (Raw(every=12), {}) if manual else (Lit(), {"accumulate_grad_batches": 12})
    batches = fit(model, data(batches=36), viz={"trace_steps": 2}, **options).profile.batches
    assert list(batches.batch_idx) == [*range(8), 11, *range(12, 20), 23]
    assert list(batches.step) == [0] * 9 + [1] * 9


def test_without_an_optimizer_each_batch_is_a_step():
    class Idle(Raw):
        def training_step(self, batch):
            self.loss(batch)

        def configure_optimizers(self):
            return None

    assert list(fit(Idle(), data(batches=6)).profile.batches.step) == [0, 1, 2]


def test_a_skipped_batch_leaves_nothing_running():
    class Skipping(Lit):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 1 else None

    batches = fit(Skipping(), max_epochs=2).profile.batches
    assert batches[["epoch", "batch_idx"]].values.tolist() == [[0, 0], [1, 0]]
    assert no_trace_of_us()


def test_each_larger_batch_is_traced():
    sizes = [8, 8, 8, 8, 9, 16, 16, 8, *(32 * 2**power for power in range(7))]
    loader = DataLoader([[torch.randn(size, 32)] for size in sizes], batch_size=None)
    assert list(fit(loader=loader).profile.batches.batch_size) == [8, 8, 8, 9, 16, *sizes[-7:]]


def test_a_resumed_run_counts_from_its_own_start():
    first = trainer()
    first.fit(Lit(), data())
    first.save_checkpoint("last.ckpt")
    callback = MemoryVizCallback(verbose=False)
    trainer(callback, max_epochs=2).fit(Lit(), data(), ckpt_path="last.ckpt")
    assert callback.profile.batches[["step", "global_step"]].values.tolist() == [[0, 4], [1, 5], [2, 6]]
    assert held(callback.profile, trace=0, layer="net.0", tensor="weight.exp_avg") == 32 * 64 * 4


def test_another_runs_files_are_never_overwritten():
    callback = MemoryVizCallback("out", verbose=False)
    trainer(callback).fit(Lit(), data())
    before = contents("out")
    trainer(callback).fit(Lit(mlp(32, 8)), data())
    assert Path(callback.dirpath).name == "out-1"
    assert held(callback.profile, category="parameters") == (32 * 8 + 8) * 4
    assert Path(fit(viz={"dirpath": "out"}).dirpath).name == "out-2"
    assert contents("out") == before


def test_a_second_run_stays_in_the_bucket(tmp_path):
    bucket = f"memory://{tmp_path.name}"
    folders = [fit(viz={"dirpath": bucket}).dirpath for _ in range(2)]
    assert [each.partition(tmp_path.name)[2] for each in folders] == ["", "/memviz-1"]


def test_a_folder_with_other_files_is_used_as_it_is(tmp_path):
    Path("notes.txt").write_text("mine")
    assert fit(viz={"dirpath": tmp_path}).dirpath == str(tmp_path)
    assert Path("notes.txt").read_text() == "mine"


def test_testing_joins_the_fit():
    callback, model = MemoryVizCallback(verbose=False), Lit()
    runner = trainer(callback)
    runner.fit(model, data())
    runner.test(model, data(), verbose=False)
    assert list(load(callback.dirpath).batches.stage) == ["train"] * 3 + ["test"] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"fast_dev_run": True, "logger": True},
        {"barebones": True, "logger": None, "num_sanity_val_steps": None},
        {"num_sanity_val_steps": 2},
    ],
)
def test_trainer_modes(options):
    callback = fit(validation=data(), **options)
    assert set(load(callback.dirpath).batches.stage) == {"train", "validate"}


def test_the_tuner_leaves_no_run_of_its_own(tmp_path):
    class Tunable(Lit):
        lr = 0.1

    callback, model = MemoryVizCallback(verbose=False), Tunable()
    runner = trainer(callback)
    Tuner(runner).lr_find(model, data(batches=30), num_training=25)
    runner.fit(model, data())
    assert callback.dirpath == str(tmp_path / "memviz")
    assert list(callback.profile.batches.step) == [0, 1, 2]


def test_of_two_at_once_the_first_measures():
    first, second = MemoryVizCallback(verbose=False), MemoryVizCallback(verbose=False)
    with pytest.warns(UserWarning, match="more than one MemoryVizCallback"):
        trainer(first, second).fit(Lit(), data())
    assert (len(first.profile.batches), len(second.profile.batches)) == (3, 0)
    assert not findings(first.profile, "not_measured")


def test_under_pytorch_lightning():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(32, 64, 8)

        def training_step(self, batch):
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callback, logger = MemoryVizCallback(verbose=False), pytorch_lightning.loggers.CSVLogger("logs")
    runner = pytorch_lightning.Trainer(callbacks=[callback], logger=logger, accelerator="cpu", max_epochs=1, **QUIET)
    runner.fit(Old(), data())
    assert callback.profile.peak_bytes == fit().profile.peak_bytes
    assert callback.profile.findings.empty and callback.dirpath.endswith("version_0/memviz")


class FromYAML(Lit):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return data()


def test_from_a_lightning_cli_file():
    callback = {"class_path": "lightning_memviz.MemoryVizCallback", "init_args": {"dirpath": "out", "trace_steps": 2}}
    config = {"trainer": {"callbacks": [callback], "max_epochs": 1, "accelerator": "cpu", **QUIET}}
    Path("config.yaml").write_text(json.dumps(config))
    LightningCLI(FromYAML, args=["fit", "--config", "config.yaml"])
    assert len(load("out").batches) == 2


def test_a_remote_folder(tmp_path):
    callback = fit(logger=CSVLogger(f"memory://{tmp_path.name}"))
    assert callback.dirpath.startswith("memory://")
    assert fsspec.filesystem("memory").exists(f"{callback.dirpath}/report.html")
    assert load(f"memory://{tmp_path.name}").peak_bytes == callback.profile.peak_bytes


def test_a_kept_callback_keeps_no_model_and_pickles():
    model = Lit()
    weight = weakref.ref(model.net[0].weight)
    callback = fit(model)
    del model
    gc.collect()
    assert weight() is None and len(callback.profile.batches) == 3
    copy = pickle.loads(pickle.dumps(callback))
    trainer(copy).fit(Lit(), data())
    assert len(copy.profile.batches) == 3


@pytest.mark.parametrize("accumulate", [1, 3])
def test_steps_are_counted_through_batches_in_which_nothing_is_due(accumulate):
    options = {"accumulate_grad_batches": accumulate, "val_check_interval": 31, "max_epochs": 2}
    viz = {"trace_steps": 1, "trace_every_n_steps": 17, "log_every_n_steps": 7}
    profile = fit(loader=data(batches=30 * accumulate + 3), validation=data(batches=1), viz=viz, **options).profile
    steps = 2 * (30 + 3 // accumulate)
    traced = profile.batches.query("stage == 'train'")
    assert list(traced.step) == list(traced.global_step) == sorted([*range(0, steps, 17)] * accumulate)
    assert list(profile.history.query("stage == 'train'").step) == list(range(6, steps, 7))


def test_a_batch_whose_shapes_cannot_be_read_is_one_warning(lenient, recwarn):
    class Odd(dict):
        def items(self):
            raise NotImplementedError("no items")

    class Swapping(Lit):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return Odd({0: batch[0]}) if self.global_step == 6 else batch

    fit(model := Swapping(), data(batches=9))
    (warning,) = (str(each.message) for each in recwarn if "lightning_memviz" in str(each.message))
    assert "no items" in warning and model.global_step == 9


@pytest.mark.parametrize("protocol", ["", "memory://"])
@pytest.mark.parametrize("name", ["dims=[64,64]", "dims=*", "dims=?"])
def test_a_path_is_never_a_pattern(protocol, name, tmp_path):
    def files(folder):
        return {path.rpartition("memviz/")[2]: system.cat_file(path) for path in system.find(folder)}

    system = fsspec.filesystem("memory" if protocol else "file")
    other = fit(viz={"dirpath": f"{protocol}{tmp_path}/dims=6/memviz"}).dirpath  # each pattern would match it
    before = files(other)
    callback = fit(viz={"dirpath": f"{protocol}{tmp_path}/{name}/memviz"})
    assert files(callback.dirpath).keys() == before.keys() and files(other) == before
    assert load(callback.dirpath).peak_bytes == callback.profile.peak_bytes
