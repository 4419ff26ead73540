"""What a plan sets aside for the card and NCCL, and what it allocates for collectives and for cuDNN."""

import json
from pathlib import Path

import pytest
import torch
from helpers import MIB
from helpers.cuda import HAS_CUDNN, STANDIN
from helpers.plans import SCRIPTS, plan, plan_json

import lightning_memviz

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
needs_cudnn = pytest.mark.skipif(not HAS_CUDNN, reason="this cuDNN cannot be asked without a GPU")
GIB = 2**30


def loop(model, step, start=""):
    Path("job.py").write_text(f"""
import sys, torch
{start}
model = {model}.cuda()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    {step}
    optimizer.step()
""")
    return "job.py"


def test_each_collective_allocates_as_on_real_ranks(python, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    script = SCRIPTS / "collectives.py"
    python.ranks(2, script, "real.json")
    notes = plan_json("--gpus", 2, "--allow-write", tmp_path, script, "planned.json")["notes"]
    real, planned = (json.loads(Path(name).read_text()) for name in ("real.json", "planned.json"))
    assert planned == real and planned["all_gather"] == planned["reduce_scatter"] == 2 * 8 * MIB
    assert "2 NCCL communicators" in notes[0]  # the pair that sends has its own


def test_fits_tight_and_does_not_fit():
    """An A100-80GB has 79.14 GiB, and its context takes 0.4 to 0.6. The second block makes torch empty its cache."""
    step = "[torch.empty(int(float(each) * 2**30), dtype=torch.uint8, device='cuda').numel() for each in sys.argv[1:]]"
    start = "assert torch.cuda.get_device_name() == 'NVIDIA A100-SXM4-80GB'"
    script = loop("torch.nn.Linear(8, 8)", f"model(model.weight).sum().backward(); {step}", start)
    fitting = plan_json("--gpu", "A100-80GB", script, 0.6, 78)
    assert (fitting["verdict"], fitting["allowance_bytes"]) == ("fits", int(0.6 * GIB))
    tight = plan_json("--gpu", "A100-80GB", script, 78.6)
    assert (tight["verdict"], tight["fits"], tight["allowance_bytes"]) == ("tight", True, int(0.4 * GIB))
    assert "the job is tight" in Path(tight["dirpath"], "memory.log").read_text()
    assert plan_json("--gpu", "A100-80GB", script, 78.95, status=1)["verdict"] == "does_not_fit"
    plan("--gpu", "A100-80GB", "--largest", "6:6", script, "78.{}", status=1)


def test_like_a_real_run(python):
    python(SCRIPTS / "mlp.py", "--truth", "truth.json")
    real = lightning_memviz.load("real")
    planned = plan_json("--like", "real", SCRIPTS / "mlp.py")
    assert planned["capacity_bytes"] == torch.cuda.mem_get_info()[1] and "as measured" in planned["notes"][0]
    assert planned["peak_bytes"] == pytest.approx(real.peak_bytes, rel=0.01)
    if STANDIN:
        assert (planned["gpu"], planned["allowance_bytes"]) == (torch.cuda.get_device_name(), 512 * MIB)


def test_a_card_that_torch_has_no_kernels_for():
    if "sm_70" in torch.cuda.get_arch_list():
        pytest.skip("this build still has them")
    script = loop("torch.nn.Conv2d(3, 8, 3)", "model(torch.ones(2, 3, 9, 9).cuda()).flatten().cumsum(0)[0].backward()")
    verdict, rest = plan("--gpu", "V100", script).stdout.split("\n", 1)
    assert "But the installed torch has no kernels for this card." in verdict and "may be too high" in rest


@needs_cudnn
def test_a_workspace_that_does_not_fit_makes_way_for_the_next_engine():
    """Input and output take 512 and 256 MiB. cuDNN's first choice has a copy of both in another layout."""
    step = "model(torch.empty(2, 64, 128, 128, 128, device='cuda', dtype=torch.half)).sum()"
    start = "torch.set_grad_enabled(False); torch.backends.cudnn.benchmark = True"
    script = loop("torch.nn.Conv3d(64, 32, 3, padding=1, bias=False).half()", step, start)
    roomy = plan_json("--gpu", "A100", script)
    assert roomy["peak_bytes"] == pytest.approx(2 * 768 * MIB, rel=0.01) and "cudnn.benchmark" in roomy["notes"][-1]
    options = ("--gpu", "A100", "--allowance", "0", "--memory")
    small = plan_json(*options, "1GiB", "--largest", "1:1", script, "{}")
    assert small["peak_bytes"] == pytest.approx(768 * MIB, rel=0.01)
    assert any("another engine" in note for note in small["notes"])
    assert plan_json(*options, "700MiB", script, status=1)["verdict"] == "does_not_fit"


@needs_cudnn
def test_recurrent_layers_batch_norm_and_attention_take_cudnns_path():
    Path("job.py").write_text("""
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.lstm = torch.nn.BatchNorm1d(64), torch.nn.LSTM(256, 256, 2, dropout=0.1)
    def forward(self, x):
        torch.nn.GRU(256, 64).cuda()(x)  # small enough for another algorithm
        x = self.lstm(self.norm(x))[0].view(1, 100, 128, 128).bfloat16()
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
model = Net().cuda()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    model(torch.ones(100, 64, 256, device="cuda")).sum().backward()
    optimizer.step()
""")
    planned = plan_json("job.py")
    profile = lightning_memviz.load(planned["dirpath"])
    assert {"cudnn_batch_norm", "cudnn_rnn"} <= {str(op).strip("_") for op in profile.allocations.op}
    gates = 2 * 4 * 100 * 64 * 256 * 4  # which cuDNN keeps for backward, for two layers
    assert gates < profile.layers.query("layer == 'lstm' and category == 'activations'").max_bytes.max() < 2.5 * gates


@needs_cudnn
def test_an_engine_that_torch_looks_up_among_the_faulty_ones_is_planned():
    """cuDNN chooses such a one for the weights' gradient of a ResNet in this layout."""
    pytest.importorskip("timm")
    images = "torch.empty(128, 3, 224, 224, device='cuda').half().contiguous(memory_format=torch.channels_last)"
    model = "timm.create_model('resnet50').half().to(memory_format=torch.channels_last)"
    assert plan_json("--gpu", "H200", loop(model, f"model({images}).sum().backward()", "import timm"))["fits"]
