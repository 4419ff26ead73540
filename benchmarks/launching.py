"""What it costs to plan a real launch line for a large model, from its configuration alone.

CUDA_PYTHON has the CUDA build of torch, and must have TRL and bitsandbytes too.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

PYTHON = os.environ.get("CUDA_PYTHON", sys.executable)
GIB = 2**30
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "dtype": "bfloat16"}
LLAMA |= {"num_key_value_heads": 8, "max_position_embeddings": 131072, "tie_word_embeddings": False}
SIZES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
TOKENIZER = """
import tokenizers, transformers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "word": 1}, unk_token="word"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
for folder in ("8B", "70B"):
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
"""
FSDP = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 4
num_processes: 32
main_process_ip: 10.0.0.1
main_process_port: 29500
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true
"""
TUNE = """
import torch, transformers
rows = [{"input_ids": torch.ones(2048, dtype=torch.long), "labels": torch.ones(2048, dtype=torch.long)}] * 4096
arguments = transformers.TrainingArguments("out", per_device_train_batch_size=1, gradient_checkpointing=True, bf16=True)
model = transformers.AutoModelForCausalLM.from_pretrained("70B", dtype=torch.bfloat16)
transformers.Trainer(model, arguments, train_dataset=rows).train()
"""
BUILD = """
import torch, transformers
model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained("8B")).to("cuda")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(100):
    tokens = torch.ones(1, 512, dtype=torch.long, device="cuda")
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
QLORA = "trl sft --model_name_or_path 8B --dataset_name data --use_peft --load_in_4bit --output_dir out"
# Each has its command, what imports the job's own libraries, and its targets for the host's memory and the time.
JOBS = {
    "8B, QLoRA, TRL's command": (QLORA, "from trl import SFTTrainer; import bitsandbytes, peft", 2, 3),
    "70B, FSDP on 32 GPUs": (
        "accelerate launch --config_file fsdp.yaml tune.py",
        "from transformers import Trainer",
        3,
        6,
    ),
    "8B, built on the CPU": ("python build.py", "from transformers import LlamaForCausalLM", 2, 3),
}


def write_files():
    for name, size in SIZES.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(LLAMA | size))
    subprocess.run([PYTHON, "-c", TOKENIZER], check=True)
    Path("data").mkdir()
    Path("data/train.jsonl").write_text((json.dumps({"text": "word " * 1024}) + "\n") * 256)
    for name, content in {"fsdp.yaml": FSDP, "tune.py": TUNE, "build.py": BUILD}.items():
        Path(name).write_text(content)


def measure(*arguments):
    """Returns the seconds, the most GiB that all its processes held together, and the output."""
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "PATH": os.path.dirname(PYTHON) + os.pathsep + os.environ["PATH"]}
    started, most = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen([PYTHON, *arguments], stdout=output, env=env)
        while process.poll() is None:
            most = max(most, sum(map(anonymous_bytes, [process, *process.children(recursive=True)])))
            time.sleep(0.2)
        output.seek(0)
        return time.perf_counter() - started, most / GIB, output.read()


def anonymous_bytes(process):
    """Counts its share of the memory that the kernel cannot drop, which leaves out the libraries' files."""
    try:
        rows = dict(line.split()[:2] for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines())
    except OSError:
        return 0
    return (int(rows.get("Pss_Anon:", 0)) + int(rows.get("Pss_Shmem:", 0))) * 1024


def plan(command):
    return measure("-m", "lightning_memviz", "plan", "--json", *command.split())


def main():
    print("\nPlans of launch lines, from a configuration alone")
    os.chdir(tempfile.mkdtemp())
    write_files()
    for name, (command, imports, most_memory, most_ratio) in JOBS.items():
        importing = min(measure("-c", imports)[0] for _ in range(2))
        seconds, host, output = plan(command)
        planned = json.loads(output)
        print(
            f"  {name}: {host:.2f} GiB (target {most_memory}), {seconds:.0f} s, {seconds / importing:.1f}x the imports "
            f"(target {most_ratio}x). {planned['strategy']}, {planned['peak_reserved_bytes'] / GIB:.1f} GiB reserved, "
            f"{planned['host_bytes'] / GIB:.0f} GiB on the real host",
            flush=True,
        )
    of_all, _, _ = plan(f"--gpu all {command}")
    print(f"  The same with --gpu all: {of_all:.0f} s, {of_all / seconds:.1f}x one plan (target 4x)")


if __name__ == "__main__":
    main()
