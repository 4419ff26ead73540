"""What `plan --fix` finds for jobs of full size, and what that costs. CUDA_PYTHON has the CUDA build."""

import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

from planning import GIB, PYTHON

LLAMA, FSDP = "examples/fine_tune.py", "--fsdp --accumulate 8 --length 2048"
OF_A_PLAN = re.compile(r"(?m)^  \w.*: (?:fits|does not fit|fails with|checking its training)")
JOBS = {
    "Llama 3.1 8B, LoRA, 2 x 4,096 tokens, RTX 4090": f"--gpu RTX-4090 {LLAMA} --lora --batch-size 2",
    "The same model in full, FSDP, 4 x A100-40GB": f"--gpu A100-40GB --gpus 4 {LLAMA} {FSDP}",
    "The same with the transformers Trainer": f"--gpu A100-40GB --gpus 4 {LLAMA} {FSDP} --transformers-trainer",
    "ResNet-152, 256 images, DDP, 4 x L4": "--gpu L4 --gpus 4 examples/resnet.py",
    "Llama 3.1 8B, LoRA, 65,536 tokens, RTX 3090": f"--gpu RTX-3090 {LLAMA} --lora --length 65536",
}


def main():
    print("\nplan --fix (target: 8 plans and 300 s)")
    for name, arguments in JOBS.items():
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            command = [PYTHON, "-m", "lightning_memviz", "plan", "--fix", "--json", "-o", folder, *arguments.split()]
            done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
        found, plans = json.loads(done.stdout), 2 + len(OF_A_PLAN.findall(done.stderr))
        fix = found["fix"] or found["closest"]
        print(
            f"  {name}: {found['peak_bytes'] / GIB:.1f} to {fix['peak_bytes'] / GIB:.1f} GiB, "
            f"{'fits' if found['fix'] else 'no fix'}, {[each['name'] for each in fix['changes']]}, "
            f"{plans} plans, {time.perf_counter() - started:.0f} s",
            flush=True,
        )
