"""`plan` takes the command that a user would really launch."""

import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from helpers.plans import plan, plan_json, start

import lightning_memviz

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
WEIGHT_BYTES = 1024 * 1024 * 4
TRAIN = """
import os, torch, torch.distributed as dist
assert torch.cuda.is_available()
model = torch.nn.Linear(1024, 1024, bias=False).cuda()
if "WORLD_SIZE" in os.environ:
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(600, 1024), 6)):
    with torch.autocast("cuda", torch.bfloat16):
        model(batch.cuda()).sum().backward()
    if step % 2:
        optimizer.step()
open("kept/trained to the end", "w")
"""
BATCH_SCRIPT = """#!/bin/bash
#SBATCH --nodes=3
#SBATCH --gres=gpu:4
set -e
trap 'touch kept/trap' EXIT
module load cuda
nodes=($(scontrol show hostnames $SLURM_JOB_NODELIST))
python -c "import torch; torch.nn.Linear(2, 2).cuda().eval()(torch.ones(2).cuda()); f = open('data', 'w'); f.write('x')"
test -s data
python -c "import torch, not_installed" || true
$REAL/srun --kill-on-bad-exit=1 torchrun --nnodes $SLURM_NNODES --nproc-per-node $(nvidia-smi -L | wc -l) \\
    --rdzv-backend c10d --rdzv-endpoint ${nodes[0]}:29500 train.py
touch kept/after
"""
ACCELERATED = """
import accelerate, torch
accelerator = accelerate.Accelerator()
model = torch.nn.Linear(1024, 1024, bias=False)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for _ in range(100):
    accelerator.backward(model(torch.ones(6, 1024, device="cuda")).sum())
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def job(monkeypatch):
    """In the end, nothing may have run beyond the planned steps."""
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    Path("train.py").write_text(TRAIN)
    Path("kept").mkdir()
    yield
    assert not os.listdir("kept")


def planned(*line):
    return plan_json("--allow-write", "kept", *line)


def weight_bytes(result):
    return lightning_memviz.load(result["dirpath"]).tree(category="parameters").total_bytes


def test_a_batch_script_for_several_nodes_submits_nothing_and_ends_with_the_plan(monkeypatch):
    """The scheduler's program is a fake, at a path that the script names."""
    Path("real").mkdir()
    Path("real/srun").write_text("#!/bin/sh\ntouch kept/submitted\n")
    Path("real/srun").chmod(0o755)
    monkeypatch.setenv("REAL", str(Path("real").resolve()))
    monkeypatch.setenv("RANK", "3")  # of the job that the plan is made in
    Path("job.sbatch").write_text(BATCH_SCRIPT)
    verdict = plan("--allow-write", "kept", "job.sbatch").stdout
    assert "Planned: DDP, 12 ranks, bfloat16 on float32 weights, batch size 6, 2 batches in each step." in verdict
    assert "on a node with 4 ranks" in verdict and "refused" not in verdict


def test_gpus_overrides_a_launcher_that_was_left_in_the_background():
    Path("run.sh").write_text("nohup torchrun --nproc-per-node 2 train.py > log 2>&1 &\n")
    assert planned("--gpus", "16", "bash", "run.sh")["world_size"] == 16


OWN_LAUNCHER = """
import multiprocessing, os, sys, time, torch
def train(rank, world_size):
    time.sleep(3 * (rank == 0))
    torch.distributed.init_process_group("nccl", "tcp://first-node:29500", rank=rank, world_size=world_size)
    if rank:
        open("kept/another rank went on", "w")
    exec(open("train.py").read().replace('"WORLD_SIZE" in os.environ', "False"), {})
if sys.argv[1] == "spawn":  # on each of two nodes
    gpus = torch.cuda.device_count()
    torch.multiprocessing.spawn(train, (2 * gpus,), nprocs=gpus)
for rank in range(3):
    multiprocessing.get_context("fork").Process(target=train, args=(rank, 3)).start()
"""


def test_a_script_that_spawns_a_rank_for_each_gpu_is_told_how_to_get_more():
    Path("launch.py").write_text(OWN_LAUNCHER)
    output = plan("launch.py", "spawn").stdout
    assert "2 ranks" in output and "on a node with" not in output
    assert "spawns only one process. If it starts one for each GPU, give their number with --gpus" in output


def test_of_the_ranks_that_a_script_starts_by_itself_only_the_first_goes_on():
    Path("launch.py").write_text(OWN_LAUNCHER)
    assert planned("launch.py", "processes")["world_size"] == 3


SPAWNED = """
import multiprocessing, time
def serve():
    open("marks/waits", "w").close()
    time.sleep(700)
def train():
    import torch
    torch.ones(1).cuda()
    multiprocessing.Process(target=serve).start()
    time.sleep(600)
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=train).start()
"""


def test_ctrl_c_shows_the_line_of_a_spawned_rank_and_not_of_its_worker():
    Path("launch.py").write_text(SPAWNED)
    Path("marks").mkdir()
    default_signal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with start("--allow-write", "marks", "launch.py", preexec_fn=default_signal) as process:
        while not os.listdir("marks") and process.poll() is None:
            time.sleep(0.1)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().split()[-1] == "time.sleep(600)"


def test_an_error_that_only_the_scan_of_the_data_meets_is_named():
    rows = """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 600
    def __getitem__(self, index):
        if index == 599:
            raise OSError("image file is truncated")
        return torch.ones(1024)
"""
    script = TRAIN.replace("torch.ones(600, 1024), 6", "Rows(), 6, num_workers=1").replace("assert", rows + "assert")
    Path("train.py").write_text(script)
    assert "ended in OSError: image file is truncated. The real job" in plan("train.py").stdout


def test_accelerate_reads_its_own_configuration():
    pytest.importorskip("accelerate")
    Path("train.py").write_text(ACCELERATED)
    config = {"distributed_type": "FSDP", "num_processes": 32, "num_machines": 4, "main_process_ip": "node1"}
    config |= {"main_process_port": 29500, "compute_environment": "LOCAL_MACHINE", "fsdp_config": {"fsdp_version": 2}}
    Path("fsdp.yaml").write_text(json.dumps(config))
    result = planned("accelerate", "launch", "--config_file", "fsdp.yaml", "train.py")
    assert (result["strategy"], result["world_size"], weight_bytes(result)) == ("FSDP2", 32, WEIGHT_BYTES // 32)


def test_deepspeed_with_a_hostfile_contacts_no_host():
    pytest.importorskip("deepspeed")
    Path("hostfile").write_text("first slots=2\nsecond slots=2\nthird slots=2\n")
    result = planned("deepspeed", "--hostfile", "hostfile", "train.py")
    assert result["world_size"] == 6 and "refused" not in str(result["notes"])


def test_a_notebook_with_magics_that_trains_in_a_fork():
    pytest.importorskip("IPython")
    fork = "import multiprocessing\nchild = multiprocessing.get_context('fork').Process(target=exec, args=(code, {}))"
    sources = ["%env NAME=train\n!cp $NAME.py copy.py", "code = open('copy.py').read()", fork, "%time child.start()"]
    cells = [{"cell_type": "code", "source": each.splitlines(keepends=True)} for each in sources]
    Path("job.ipynb").write_text(json.dumps({"cells": [{"cell_type": "markdown", "source": "# Text"}, *cells]}))
    assert weight_bytes(planned("job.ipynb")) == WEIGHT_BYTES


def test_the_error_of_a_child_is_shown_and_an_inference_before_it_is_no_plan():
    Path("front.py").write_text(
        "import subprocess, sys\n"
        "for code in ('torch.nn.Linear(2, 2).cuda().eval()(torch.ones(2).cuda())', 'open(\"absent.csv\")'):\n"
        "    subprocess.run([sys.executable, '-c', 'import torch; ' + code], check=True)\n"
    )
    errors = plan("front.py", status=2).stderr
    assert "No such file or directory: 'absent.csv'" in errors and "the script failed" in errors.splitlines()[-1]


CARDS = """
import sys, torch
size = 2**30
if "by the card" in sys.argv:
    size = torch.cuda.get_device_properties(0).total_memory // 32
model = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True, device="cuda")
optimizer = torch.optim.AdamW(model.parameters())
for count in (12, 21):  # the block that the first leaves in the cache is too small for the second
    torch.empty(count * size, dtype=torch.uint8, device="cuda")
for _ in range(100):
    with torch.autocast("cuda", torch.float16):
        model(torch.ones(4, 512, 256, device="cuda")).sum().backward()
    optimizer.step()
"""


def test_the_rows_for_several_cards_are_those_of_their_own_plans():
    Path("train.py").write_text(CARDS)
    done = plan("--json", "--gpu", "T4,l4,a100 40g,H100,B200", "train.py")
    rows = {row["gpu"]: row for row in json.loads(done.stdout)["cards"]}
    assert [row["verdict"] for row in rows.values()] == ["does_not_fit", "fits", "fits", "fits", "fits"]
    assert [row["peak_reserved_bytes"] // 2**30 for row in rows.values()] == [21, 21, 33, 33, 33]
    assert done.stderr.count("Planning for") == 3
    for name in ("L4", "H100"):
        assert rows[name]["peak_reserved_bytes"] == plan_json("--gpu", name, "train.py")["peak_reserved_bytes"]


def test_a_script_that_goes_by_the_size_of_the_card_is_not_replayed():
    Path("train.py").write_text(CARDS)
    rows = plan_json("--gpu", "L4,A100-80GB", "train.py", "by the card")["cards"]
    assert [row["verdict"] for row in rows] == ["fits", "fits"]
    assert rows[0]["peak_reserved_bytes"] < 15 * 2**30 < 51 * 2**30 < rows[1]["peak_reserved_bytes"]
