"""Large tensors on the CPU cost a plan nothing until they are read, and then they have their true values."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a plan needs Linux")

SCRIPT = """
import copy, io, json, pickle, torch
from torch import nn
from lightning_memviz.plan.worker.host import Host
from lightning_memviz.plan.worker.isolation import saving
from lightning_memviz.plan.worker.torch_private.dispatcher import intercept_operators

def resident():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) // 1024

def padded():
    canvas, image = torch.zeros(512, 512), torch.arange(2.0**16).view(256, 256)
    canvas[:256, :256] = image
    return canvas

def changed_afterwards():
    source = torch.full((512, 512), 3.0)
    result, added = source * 2, torch.arange(512.0)
    result += added
    source.fill_(7), added.zero_()
    return result

def long_chain():
    tensor = torch.ones(512, 512)
    for _ in range(500):
        tensor = tensor + tensor * 0.001
    return tensor

def from_the_loader():
    data = torch.ones(64, 4096).mul_(5)
    return next(iter(torch.utils.data.DataLoader(data, 64, num_workers=1)))

MAKERS = {
    "cast": lambda: torch.full((512, 512), 1.5).t().to(torch.bfloat16).float(),
    "a part": lambda: torch.ones(1024, 512).index_fill_(0, torch.tensor([3]), 0).narrow(0, 2, 512),
    "joined": lambda: torch.cat([torch.ones(512, 512), torch.arange(512.0)[None], torch.full((512, 512), 2.0)]),
    "numpy": lambda: torch.from_numpy(torch.ones(512, 512).numpy()),
    "list": lambda: torch.tensor(torch.ones(512, 512).tolist()),
    "deep copy": lambda: copy.deepcopy(torch.ones(512, 512)),
    "pickle": lambda: pickle.loads(pickle.dumps(torch.ones(512, 512))),
    "shared": lambda: torch.ones(512, 512).share_memory_(),
    "convolution": lambda: nn.functional.conv2d(torch.ones(2, 64, 32, 32), torch.ones(256, 64, 3, 3)),
    "checkpoint": lambda: torch.load("large.pt")["weight"][:512].double(),
    "padded": padded, "changed afterwards": changed_afterwards, "long chain": long_chain, "loader": from_the_loader,
}
torch.save({"weight": torch.arange(8200.0)[:, None].expand(8200, 8200).contiguous()}, "large.pt")
expected = {name: make() for name, make in MAKERS.items()}

host = Host()
intercept_operators(None, host.deferral.run)
saving.skip_large_data(host.deferral)
first = torch.ones(2**26)  # as much as is filled for real
before = resident()
model = nn.Sequential(*[nn.Linear(4096, 4096) for _ in range(16)]).to(torch.bfloat16).float()
twin = copy.deepcopy(model)
loaded = torch.load("large.pt")["weight"].double()
found = {"grew": resident() - before, "real": host.of_a_node(1, False).rank_bytes // 2**20 - before}
found["deviation"] = model[3].weight.std().item()
found["twins"] = torch.equal(model[3].weight, twin[3].weight), torch.equal(model[3].weight, model[4].weight)
found["wrong"] = [name for name, make in MAKERS.items() if not torch.equal(make(), expected[name])]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deferral")
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=folder, stdout=subprocess.PIPE, check=True)
    Path(folder, "large.pt").unlink()
    return json.loads(done.stdout)


def test_weights_take_no_memory_but_count_for_the_real_job(found):
    two_models, checkpoint = 2 * 16 * 64, 3 * 8200**2 * 4 // 2**20
    assert found["grew"] < 100
    assert found["real"] == pytest.approx(two_models + checkpoint, abs=100)


def test_weights_that_are_read_were_initialized_as_usual(found):
    assert found["deviation"] == pytest.approx(4096**-0.5 / 3**0.5, rel=0.01)
    assert found["twins"] == [True, False]


def test_data_has_its_true_values(found):
    assert found["wrong"] == []
