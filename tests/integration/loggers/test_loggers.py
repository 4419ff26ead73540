"""Real loggers, offline, read back from what they stored."""

import gzip
import inspect
import io
import json
import zipfile
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from helpers import MIB
from helpers.loggers import Recording, WithTablesAndFiles
from helpers.training import HOSTILE_NAMES, Lit, data, fit, hostile_model
from lightning.pytorch import loggers
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn

KEYS = {f"memory/{name}_mib" for name in ("peak", "host_rss")}
KEYS |= {f"memory/{name}_at_peak_mib" for name in ("parameters", "gradients", "optimizer", "activations")}
EVERY_STEP = {"log_every_n_steps": 1}


def test_csv_logger():
    first, second = loggers.CSVLogger("first"), loggers.CSVLogger("second")
    profile = fit(loader=data(batches=6), logger=[first, second], log_every_n_steps=2).profile
    for logger in (first, second):
        metrics = pd.read_csv(f"{logger.log_dir}/metrics.csv")
        assert set(metrics) == {"step", *KEYS} and {1, 3, 5} <= set(metrics.step)
        assert metrics["memory/peak_mib"].iloc[-1] == pytest.approx(profile.peak_bytes / MIB)
        assert len(pd.read_csv(f"{logger.log_dir}/memviz/layers.csv")) == len(profile.layers)
        assert [path.name for path in Path(logger.log_dir).glob("memviz*")] == ["memviz"]


def test_scalars_go_at_the_steps_of_self_log():
    class Logging(Lit):
        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch))
            return loss

    logger = Recording()
    fit(Logging(), data(batches=20), logger=logger, log_every_n_steps=4, accumulate_grad_batches=2)
    theirs = [step for step, metrics in logger.metrics if "loss" in metrics]
    ours = [step for step, metrics in logger.metrics if "memory/host_rss_mib" in metrics]
    assert theirs == ours[:-1] == [3, 7]


def test_tensorboard():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    logger = loggers.TensorBoardLogger("logs")
    callback = fit(hostile_model(), logger=logger, **EVERY_STEP)
    events = EventAccumulator(logger.log_dir).Reload()

    def last(tag):
        return events.Tensors(tag)[-1].tensor_proto

    assert set(events.PluginTagToContent("scalars")) >= KEYS
    assert last("memory/peak_mib").float_val[0] == pytest.approx(callback.profile.peak_bytes / MIB)
    assert f"<td>{callback.profile.peak_bytes}</td>" in last("memory/batches/text_summary").string_val[0].decode()
    assert len(events.Tensors("memory/report")) == 2  # after the traced steps, and at the end
    assert gzip.decompress(last("memory/report").string_val[0]) == Path(callback.dirpath, "report.html").read_bytes()


@pytest.mark.slow
def test_mlflow(tmp_path):
    logger = loggers.MLFlowLogger(
        tracking_uri=f"sqlite:///{tmp_path}/mlflow.db", artifact_location=str(tmp_path / "store")
    )
    callback = fit(logger=logger, **EVERY_STEP)
    metrics = logger.experiment.get_run(logger.run_id).data.metrics
    assert set(metrics) == KEYS and metrics["memory/peak_mib"] == callback.profile.peak_bytes / MIB
    stored = Path(logger.experiment.download_artifacts(logger.run_id, "memviz"))
    assert list(pd.read_csv(stored / "batches.csv").peak_bytes) == list(callback.profile.batches.peak_bytes)
    assert (stored / "report.html").read_text() == callback.profile.to_html()


def test_mlflows_file_store_gets_no_folder_of_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    callback = fit(logger=loggers.MLFlowLogger(save_dir=str(tmp_path / "mlruns")))
    assert callback.dirpath == str(tmp_path / "memviz") and not (tmp_path / "mlruns/memviz").exists()


def test_wandb(tmp_path):
    import wandb

    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
    logger = loggers.WandbLogger(offline=True, save_dir=tmp_path, settings=settings)
    try:
        profile = fit(logger=logger, **EVERY_STEP).profile
        summary = dict(logger.experiment.summary)
    finally:
        wandb.finish()
        wandb.teardown()
    assert summary["memory/peak_mib"] == profile.peak_bytes / MIB
    (files,) = tmp_path.glob("wandb/offline-run-*/files")
    for name in ("batches", "layers", "history"):
        stored = json.loads((files / summary[f"memory/{name}"]["path"]).read_text())
        table = getattr(profile, name)
        assert stored["columns"] == list(table) and len(stored["data"]) == len(table)
    assert stored["data"][0][list(table).index("allocated_bytes")] is None
    assert (files / summary["memory/report"]["path"]).read_text() == profile.to_html()


def test_comet(tmp_path):
    off = dict.fromkeys(("log_env_details", "log_code", "log_git_metadata", "log_git_patch"), False)
    is_old = "save_dir" in inspect.signature(loggers.CometLogger).parameters  # as in Lightning 2.4
    folder = {"save_dir" if is_old else "offline_directory": str(tmp_path)}
    logger = loggers.CometLogger(auto_output_logging=False, **folder, **off)
    experiment = logger.experiment  # asked after the run, Lightning 2.4 would start another
    try:
        profile = fit(logger=logger, **EVERY_STEP).profile
    finally:
        experiment.end()
    (archive,) = map(zipfile.ZipFile, tmp_path.glob("*.zip"))
    messages = [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
    metrics = {each["metric"]["metricName"]: each["metric"]["metricValue"] for each in messages if each.get("metric")}
    assert metrics["memory/peak_mib"] == profile.peak_bytes / MIB
    assets = {each["additional_params"]["fileName"]: each["file_path"] for each in messages if each.get("file_path")}
    assert list(pd.read_csv(io.BytesIO(archive.read(assets["memviz-batches.csv"]))).peak_bytes) == list(
        profile.batches.peak_bytes
    )
    assert archive.read(assets["memviz-report.html"]).decode() == profile.to_html()


def test_any_other_logger_with_a_remote_folder(tmp_path):
    plain, rich = Recording(), WithTablesAndFiles()
    callback = fit(logger=[plain, rich, DummyLogger()], viz={"dirpath": f"memory://{tmp_path.name}"}, **EVERY_STEP)
    assert set(plain.metrics[-1][1]) == set(rich.metrics[-1][1]) == KEYS
    assert [key for key, _ in rich.tables].count("memory/layers") == 2
    pd.testing.assert_frame_equal(dict(rich.tables)["memory/layers"], callback.profile.layers)
    assert rich.files["report.html"] == fsspec.filesystem("memory").cat(f"{callback.dirpath}/report.html")


def test_one_failing_logger_costs_nothing_else(lenient, recwarn):
    class Broken(WithTablesAndFiles):
        def log_metrics(self, *args, **kwargs):
            raise ConnectionError("the server is down")

        log_table = log_metrics

    healthy = WithTablesAndFiles()
    callback = fit(logger=[Broken(), healthy], **EVERY_STEP)
    (warning,) = (str(each.message) for each in recwarn if "lightning_memviz" in str(each.message))
    assert "Broken" in warning and "the server is down" in warning
    assert healthy.files["report.html"] == Path(callback.dirpath, "report.html").read_bytes()


def test_a_post_mortem_reaches_the_loggers():
    from helpers.faults import Failing

    logger = WithTablesAndFiles()
    with pytest.raises(RuntimeError):
        fit(Failing("forward", 0), logger=logger)
    assert list(dict(logger.tables)["memory/findings"].code) == ["oom"]


def test_names_stay_text_in_csv_and_terminal(capsys):
    model = hostile_model()
    model.add_module("=SUM(A1)", nn.Linear(2, 2))
    callback = fit(model, viz={"verbose": True})
    stored = set(pd.read_csv(f"{callback.dirpath}/layers.csv", keep_default_na=False).layer)
    assert "'=SUM(A1)" in stored and "=SUM(A1)" in set(callback.profile.layers.layer)
    assert stored >= {f"net.{name}".replace("\n", "\\n").replace("\x1b", "\\x1b") for name in HOSTILE_NAMES}
    assert not any(b"\x1b" in file.read_bytes() for file in Path(callback.dirpath).glob("*.csv"))
    assert set(callback.profile.layers.layer) >= {f"net.{name}" for name in HOSTILE_NAMES}
    text = capsys.readouterr().err + Path(callback.dirpath, "memory.log").read_text(encoding="utf-8")
    assert "\x1b" not in text and "\\x1b[31m" in text


def test_tensorboard_with_a_remote_folder(tmp_path):
    logger = loggers.TensorBoardLogger(f"memory://{tmp_path.name}")
    callback = fit(logger=logger)
    files = fsspec.filesystem("memory")
    (events,) = files.glob(f"{logger.log_dir}/events.*")
    assert files.cat(f"{logger.log_dir}/memviz/report.html").decode() == callback.profile.to_html()
    assert b"memory/report" in files.cat(events)
