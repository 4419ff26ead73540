"""A plan needs no weights, and leaves none that it has made up."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers.plans import plan_json

import lightning_memviz

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
LLAMA = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 64, "dtype": "bfloat16"}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 32, "tie_word_embeddings": True}
LLAMA_WEIGHTS = 128256 * 4096 + 4 * 4096**2 + 3 * 64 * 4096 + 3 * 4096
SCRIPT = """
import diffusers, huggingface_hub, peft, safetensors.torch, timm, torch, torchvision, transformers
models = torch.nn.ModuleDict()
models["folder"] = transformers.AutoModelForCausalLM.from_pretrained("only_config", dtype=torch.float32)
assert models["folder"].config.name_or_path == "only_config"
models["pickled"] = transformers.AutoModelForCausalLM.from_pretrained("a/pickled")
models["adapted"] = peft.PeftModel.from_pretrained(torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)), "adapter")
models["unet"] = diffusers.UNet2DModel.from_pretrained("pipeline", subfolder="unet")
models["timm"] = timm.create_model("resnet18.a1_in1k", pretrained=True)
models["vision"] = torchvision.models.resnet18(weights="DEFAULT")
table = safetensors.torch.load_file(huggingface_hub.hf_hub_download("a/plain", "table.safetensors"))["table"]
models["table"] = torch.nn.Embedding.from_pretrained(table.float())
held = int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) // 1024
assert held < 1500, held
models["head"] = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(models.cuda().parameters(), 0.1)
for _ in range(100):
    models["head"](torch.ones(8, device="cuda")).sum().backward()
    optimizer.step()
"""
HEADER = json.dumps({"table": {"dtype": "BF16", "shape": [2**20, 1024], "data_offsets": [0, 2**31]}}).encode().ljust(96)
# Each has its first bytes and its size.
FILES = {
    "/a/plain/table.safetensors": (len(HEADER).to_bytes(8, "little") + HEADER, 8 + len(HEADER) + 2**31),
    "/a/pickled/config.json": (json.dumps(LLAMA).encode(), len(json.dumps(LLAMA))),
    "/a/pickled/pytorch_model.bin": (b"", 2**31),
}


@pytest.fixture
def hub(monkeypatch):
    """A fake of Hugging Face's hub, for the real client. It lists how many bytes each download has asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            owner, _, rest = self.path.partition("/resolve/")
            start, size = FILES.get(f"{owner}/{rest.partition('/')[2]}", (b"", 0))
            if "Range" in self.headers:
                size = int(self.headers["Range"].rpartition("-")[2]) + 1
            self.send_response(200 if size else 404)
            headers = {"ETag": hashlib.sha256(start).hexdigest(), "X-Repo-Commit": "c" * 40, "Content-Length": size}
            for name, value in {**headers, "X-Error-Code": "" if size else "EntryNotFound"}.items():
                self.send_header(name, value)
            self.end_headers()
            return start[:size], size

        def do_GET(self):
            content, size = self.do_HEAD()
            asked.append(size)
            self.wfile.write(content)

    asked, server = [], ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    yield asked
    server.shutdown()


def test_each_library_loads_with_no_weights_and_no_cache_keeps_any(hub, monkeypatch):
    for package in ("transformers", "diffusers", "peft", "timm"):
        pytest.importorskip(package)
    for name in ("HF_HOME", "TORCH_HOME"):
        monkeypatch.setenv(name, name)
        Path(name).mkdir()
    Path("site").mkdir()  # torchvision downloads from the fake too, which has nothing for it
    Path("site/sitecustomize.py").write_text(
        "import os, wrapt\n"
        "def redirect(hub):\n"
        "    download = hub.download_url_to_file\n"
        "    hub.download_url_to_file = lambda url, *rest, **more: download(os.environ['HF_ENDPOINT'], *rest, **more)\n"
        "wrapt.register_post_import_hook(redirect, 'torch.hub')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()), prepend=os.pathsep)
    configs = {
        "only_config/config.json": LLAMA,
        "pipeline/unet/config.json": {"block_out_channels": [32, 32, 32, 32]},
        "adapter/adapter_config.json": {"peft_type": "LORA", "r": 128, "target_modules": ["0"]},
    }
    for name, config in configs.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(json.dumps(config))
    Path("only_config/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("job.py").write_text(SCRIPT)

    result = plan_json("--allow-write", "only_config", "job.py")
    layers = lightning_memviz.load(result["dirpath"]).tree(category="parameters").walk()
    sizes = {name.removeprefix("models."): node.total_bytes for name, node in layers}
    expected = {"folder": 4 * LLAMA_WEIGHTS, "pickled": 2 * LLAMA_WEIGHTS, "table": 2**32}
    assert {name: sizes[name] for name in expected} == pytest.approx(expected, rel=0.002)
    assert sizes["adapted"] == 512 + 2 * 128 * 8 * 4
    assert 4 * LLAMA_WEIGHTS + 2**32 < result["host_bytes"] < 4 * LLAMA_WEIGHTS + 2**32 + 2 * 2**30
    assert any("made up" in note and "only_config" in note for note in result["notes"])
    assert max(hub) < 1024
    kept = [file for name in ("HF_HOME", "TORCH_HOME", "only_config") for file in Path(name).rglob("*")]
    assert sorted(file.name for file in kept if file.suffix in (".safetensors", ".bin")) == ["model.safetensors"]
    assert max(file.stat().st_size for file in kept if file.is_file()) < 1024
