"""A plan leaves nothing behind, and says so when it cannot be made."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from helpers import CHECKOUT
from helpers.plans import SCRIPTS, plan, plan_json
from helpers.processes import run_python

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listener.requests.append(self.path)
            self.send_response(200)
            self.end_headers()

        do_POST = do_PUT = do_GET

    listener = HTTPServer(("127.0.0.1", 0), Handler)
    listener.requests = []
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    yield listener
    listener.shutdown()


def files(folder):
    return {str(each): each.is_file() and each.read_bytes() for each in Path(folder).rglob("*")}


@pytest.mark.parametrize(("ending", "status"), [("fits", 0), ("too large", 1), ("error", 2)])
def test_nothing_is_saved_logged_or_sent(ending, status, server, tmp_path_factory, monkeypatch):
    for package in ("httpx", "huggingface_hub", "safetensors", "tensorboard"):
        pytest.importorskip(package)
    for name in ("checkpoints/last.ckpt", "results.txt", "weights.safetensors", "hub/best.pt"):
        Path("earlier", name).parent.mkdir(parents=True, exist_ok=True)
        Path("earlier", name).write_text("real")
    monkeypatch.setenv("HF_HOME", "earlier/hub")
    shutil.copy(SCRIPTS / "publishing.py", ".")
    before, out, temporary = files("."), tmp_path_factory.mktemp("out"), tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(temporary))

    done = plan("-o", out, "publishing.py", f"http://127.0.0.1:{server.server_port}", ending, status=status)
    assert files(".") == before and not files(temporary) and not server.requests
    if ending == "error":
        assert not done.stdout and not files(out)
        assert """raise KeyError("the script's own")\n""" in done.stderr and "lightning_memviz/" not in done.stderr
    else:
        assert f"What the script saved was discarded: {Path.cwd() / 'earlier'}" in done.stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "sparse_product",
            "a plan cannot emulate a sum or a product of two sparse matrices, which the script uses at ",
        ),
        ("caught_product", "a plan cannot emulate a sum or a product of two sparse matrices"),
        ("endless", "the loop at "),
        ("lacking_collective", "a plan cannot emulate a call that ended in 'RuntimeError: sourceRank"),
        ("on_the_cpu", "the script's Trainer runs on cpu"),
        ("no_trainer", "the script ended without calling fit"),
        ("loop_on_the_cpu", "the script's model is on the CPU"),
    ],
)
def test_one_message_where_there_can_be_no_plan(name, message):
    done = plan("--json", SCRIPTS / "unplannable.py", name, status=2)
    assert done.stderr.startswith(f"lightning-memviz: {message}") and done.stderr.count("\n") == 1
    assert not done.stdout and not os.listdir()


def test_only_a_fit_of_the_same_trainer_lets_the_script_go_on():
    Path("probe.py").write_text("""
import os, lightning as L
from lightning.pytorch.demos.boring_classes import BoringModel
trainer, classifier = L.Trainer(), None
features = trainer.predict(BoringModel())
os.system("touch marks/later_code_ran")
classifier.fit(features)
""")
    Path("marks").mkdir()
    assert plan("--allow-write", "marks", "probe.py").stdout.startswith("Plan: predict alone, without training, fits")
    assert sorted(os.listdir()) == ["marks", "memviz-plan", "probe.py"] and not os.listdir("marks")


def test_a_process_that_cannot_be_followed_cannot_use_the_device():
    assert "a plan cannot follow it" in plan(SCRIPTS / "unplannable.py", "other_process", status=2).stderr


def test_no_real_driver_and_no_other_rank(server):
    Path("job.py").write_text(f"""
import os, lightning as L, torch, torch.distributed as dist
from lightning.pytorch.demos.boring_classes import BoringModel
dist.init_process_group("nccl", init_method="tcp://127.0.0.1:{server.server_port}")
class Model(BoringModel):
    def on_train_start(self):
        gathered = [None] * 4
        dist.all_gather_object(gathered, "rank 0", group=dist.new_group(backend="gloo"))
        assert gathered == ["rank 0"] * 4 and self.trainer.strategy.broadcast("word") == "word"
        assert not any(target.startswith(("socket:", "/dev/nvidia")) for target in descriptors())
        drivers = [line for line in open("/proc/self/maps") if "libcuda.so" in line or "libnvidia-ml" in line]
        assert not drivers and os.environ["CUDA_VISIBLE_DEVICES"] == ""
def descriptors():
    return [os.readlink(each.path) for each in os.scandir("/proc/self/fd")]
L.Trainer(strategy="ddp").fit(Model())
""")
    assert plan_json("--gpus", "4", "job.py")["world_size"] == 4 and not server.requests


def test_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert plan(SCRIPTS / "mlp.py", status=2).stderr == (
        "lightning-memviz: a plan needs a C compiler, and none was found: install gcc, or set CC to one\n"
    )


def test_installed_from_a_wheel(monkeypatch, tmp_path):
    """It needs PyPI and npm, to build the wheel."""
    pytest.importorskip("helpers.cuda").STANDIN or pytest.skip("a GPU's machine may have no network")
    run_python("-m", "pip", "wheel", "--no-deps", "-w", "dist", CHECKOUT)
    (wheel,) = Path("dist").glob("*-py3-none-any.whl")
    run_python("-m", "pip", "install", "--no-deps", "--target", "site", wheel)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    script = "import lightning_memviz as installed\nassert '/site/' in installed.__file__\n"
    Path("job.py").write_text(script + (SCRIPTS / "mlp.py").read_text())
    assert plan_json("job.py")["fits"] and list(Path("a cache").rglob("libcuda.so.1"))


def test_device_properties_are_where_cudas_header_has_them():
    """The stand-in has its own description of the struct. torch reads it through the real one."""
    pytest.importorskip("helpers.cuda").STANDIN or pytest.skip("needs the stand-in")
    env = {**os.environ, "STANDIN_CAPABILITY": "86", "STANDIN_MULTIPROCESSORS": "72", "STANDIN_BYTES": str(2**33)}
    script = "import torch; p = torch.cuda.get_device_properties(1); print([getattr(p, n) for n in {}])"
    names = ["major", "minor", "multi_processor_count", "total_memory", "max_threads_per_multi_processor"]
    names += ["L2_cache_size", "regs_per_multiprocessor", "warp_size"]
    found = subprocess.check_output([sys.executable, "-c", script.format(names)], env=env, text=True)
    assert found.strip() == str([8, 6, 72, 2**33, 1536, 50 * 2**20, 65536, 32]), torch.version.cuda
