"""The script's files from run to run, refused writes, old kernels, and a script that hangs."""

import ctypes
import errno
import functools
import hashlib
import os
import signal
import struct
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
import torch
from helpers.plans import plan, plan_json, start

from lightning_memviz.plan.overlay import landlock

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
FIT = """
import lightning
from lightning.pytorch.demos.boring_classes import BoringModel
lightning.Trainer().fit(BoringModel())
"""
WEIGHTS = b"weights"


@pytest.fixture
def hub(monkeypatch):
    """A fake of Hugging Face's hub, for the real client. It lists the downloads."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            headers = {"ETag": hashlib.sha256(WEIGHTS).hexdigest(), "X-Repo-Commit": "c" * 40}
            for name, value in {**headers, "Content-Length": len(WEIGHTS)}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            downloads.extend([self.path] * self.path.endswith((".bin", ".pth", ".csv")))
            self.do_HEAD()
            self.wfile.write(WEIGHTS)

    downloads, server = [], HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    yield downloads
    server.shutdown()


def test_data_is_fetched_once_and_only_the_hubs_keep_it(hub, monkeypatch):
    client = pytest.importorskip("huggingface_hub")
    for name in ("HF_HOME", "TORCH_HOME"):
        monkeypatch.setenv(name, name)
        Path(name).mkdir()
    Path("job.py").write_text(f"""
import os, torch, urllib.request, huggingface_hub
server, folder = os.environ["HF_ENDPOINT"], torch.hub.get_dir() + "/checkpoints"
assert open(huggingface_hub.hf_hub_download("a/b", "model.bin")).read() == "weights"
if not os.path.exists("data.csv"):
    urllib.request.urlretrieve(server + "/data.csv", "data.csv")
    os.makedirs(folder)
    torch.hub.download_url_to_file(server + "/model.pth", folder + "/model.pth")
    torch.save("made up", folder + "/mine.pth")
{FIT}""")
    assert plan_json("--largest", "1:2", "job.py", "{}")["largest"] == 2
    assert len(hub) == 3 and not Path("data.csv").exists()
    cached = client.hf_hub_download("a/b", "model.bin", cache_dir="HF_HOME/hub", local_files_only=True)
    assert Path(cached).read_bytes() == WEIGHTS
    assert {each.name: each.read_bytes() for each in Path("TORCH_HOME").rglob("*.*")} == {"model.pth": WEIGHTS}


def test_a_script_that_insists_on_a_new_folder_can_run_twice():
    Path("job.py").write_text(f"import os\nos.mkdir('out')\n{FIT}")
    assert plan_json("--largest", "1:2", "job.py", "{}")["largest"] == 2 and not Path("out").exists()


@pytest.mark.skipif(not landlock.version(), reason="needs Landlock")
def test_a_refused_write_is_named_and_can_be_allowed():
    Path("out").mkdir()
    source = 'int main() { int f = creat("out/file", 0644); perror("out/file"); return dprintf(f, "new\\n") < 0; }'
    headers = ["-include", "stdio.h", "-include", "fcntl.h"]
    subprocess.run(["gcc", "-static", *headers, "-xc", "-", "-o", "static"], input=source, text=True, check=True)
    command = "subprocess.run(['./static'], check=True)"
    saving = "kept = torch.empty(2**28, device='cuda'); torch.save(torch.arange(3), 'out/tokens.pt')"
    Path("job.py").write_text(f"import subprocess, torch\n{command}\n{saving}\n{FIT}")
    message = plan("job.py", status=2).stderr.splitlines()[-1]
    assert "out/file" in message and "--allow-write" in message and not os.listdir("out")
    assert "discarded" not in plan("--allow-write", "out", "job.py").stdout
    assert Path("out/file").read_text() == "new\n" and torch.load("out/tokens.pt").tolist() == [0, 1, 2]


def lose_landlock(libc):
    """A seccomp filter, which has the kernel answer its three calls as one does that lacks them."""
    load_number, jump_if_least, answer = 0x20, 0x35, 0x06
    steps = [(load_number, 0, 0, 0), (jump_if_least, 0, 2, 444), (jump_if_least, 1, 0, 447)]
    steps += [(answer, 0, 0, 0x50000 | errno.ENOSYS), (answer, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc.prctl(38, *map(ctypes.c_long, (1, 0, 0, 0)))
    assert not libc.prctl(22, ctypes.c_long(2), struct.pack("HP", len(steps), ctypes.addressof(code)))


HANGS = """
import os, subprocess, time
os.remove("result")
child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
open("marks/pids", "w").write(f"{os.getpid()} {child.pid}")
print("waiting for the data server")
time.sleep(1000)  # here
"""


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it did not happen")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def hanging(monkeypatch, tmp_path_factory):
    """Starts a plan that hangs. In the end, its processes and folders must be gone, and the user's file still there."""
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path_factory.mktemp("temporary")))
    Path("result").write_text("real")
    Path("marks").mkdir()
    Path("jöb.py").write_text(HANGS)
    yield functools.partial(start, "--allow-write", "marks", "jöb.py")
    wait_until(lambda: all(is_gone(int(pid)) for pid in Path("marks/pids").read_text().split()))
    wait_until(lambda: not os.listdir(temporary))
    assert Path("result").read_text() == "real"


def test_a_script_that_hangs_shows_its_output_and_ctrl_c_its_line(hanging):
    with hanging(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        assert process.stderr.readline().startswith("The script has not used the device for ")
        assert any("waiting for the data server" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        last = process.stderr.read().splitlines()[-3:]
    assert process.returncode == 130
    assert [line.strip() for line in last] == [
        "It was at (most recent call last):",
        f'File "{Path("jöb.py").resolve()}", line 7, in <module>',
        "time.sleep(1000)  # here",
    ]


def test_an_old_kernel_is_told_of_first_and_the_worker_ends_with_a_killed_plan(hanging):
    with hanging(preexec_fn=functools.partial(lose_landlock, ctypes.CDLL(None))) as process:
        first_line, had_begun = process.stderr.readline(), Path("marks/pids").exists()
        wait_until(lambda: Path("marks/pids").exists() and Path("marks/pids").read_text())
        process.kill()
    assert "has no Landlock" in first_line and not had_begun


def test_the_runs_of_a_search_are_forks_that_share_nothing():
    Path("seen").mkdir()
    Path("job.py").write_text(
        """import os, sys, torch
with open("seen/parents", "a") as file:
    print(os.getppid(), hasattr(torch, "left_by_a_run"), file=file)
torch.left_by_a_run = True
torch.nn.Linear(8, 8, device="cuda")(torch.empty(int(sys.argv[1]), 8, device="cuda"))
"""
    )
    plan("--allow-write", "seen", "--largest", "1:2", "job.py", "{}")
    first, second = Path("seen/parents").read_text().splitlines()
    parent, was_left = first.split()
    assert first == second and was_left == "False" and not Path("/proc", parent).exists()


def test_a_site_that_asks_for_cuda_as_soon_as_torch_is_imported(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        'import wrapt\nwrapt.register_post_import_hook(lambda torch: torch.cuda.is_available(), "torch")'
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()), prepend=os.pathsep)
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    Path("job.py").write_text(FIT)
    assert plan_json("job.py")["verdict"] == "fits"
