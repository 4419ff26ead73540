"""Sets plans beside real runs, for the ordinary jobs in `gpu_jobs/`. Its `requirements.txt` lists their libraries.

With no GPU, `python benchmarks/real_gpu.py plan` plans each job for an H200. On a GPU, `python benchmarks/real_gpu.py
measure --gpu NAME` runs each job too, and sets torch's own counters beside its plan for that card.

`gpu_jobs/h200.csv` has the bytes of the plans of release 0.3.0, and how far those were from a real H200, rounded.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PYTHON = os.environ.get("CUDA_PYTHON", sys.executable)
JOBS = Path(__file__).resolve().parent / "gpu_jobs"
GIB = 2**30
MEASURE = """
import json, os, runpy, sys, torch
sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
counters = {"peak_bytes": torch.cuda.max_memory_allocated(), "peak_reserved_bytes": torch.cuda.max_memory_reserved()}
with open("measured.json", "w") as file:
    json.dump(counters, file)
"""


def plan(job, gpu):
    with tempfile.TemporaryDirectory() as folder:
        command = [PYTHON, "-m", "lightning_memviz", "plan", "--json", "--gpu", gpu, JOBS / f"{job}.py"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if not done.stdout:
        return {"error": done.stderr.strip().splitlines()[-1]}
    return json.loads(done.stdout)


def measure(job):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([PYTHON, "-c", MEASURE, JOBS / f"{job}.py"], cwd=folder, check=True, capture_output=True)
        return json.loads(Path(folder, "measured.json").read_text())


def beside_the_h200(peak, known):
    if not known["plan_bytes"]:
        return "no real figure is known"
    moved = peak / int(known["plan_bytes"])
    if match := re.fullmatch(r"([+-][\d.]+)%", known["plan_over_real"]):
        return f"about {moved * (1 + float(match[1]) / 100) - 1:+.1%} from the real peak"
    return f"{moved - 1:+.2%} from the plan of 0.3.0, which was {known['plan_over_real'] or 'not measured'}"


def main(names=(), gpu="H200", measures=False):
    print(f"\nPlans of ordinary jobs, for the {gpu} (target: within 1% of the real peak)")
    with (JOBS / "h200.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["job"] in names or not names]
    for known in rows:
        job, started = known["job"], time.perf_counter()
        planned = plan(job, gpu)
        if "error" in planned:
            print(f"  {job}: no plan: {planned['error']}", flush=True)
            continue
        peak, seconds = planned["peak_bytes"], time.perf_counter() - started
        parts = [f"{peak / GIB:.2f} GiB in {seconds:.0f} s", f"{len(planned['guesses'])} guesses"]
        if measures:
            parts += [f"{key} {planned[key] / real - 1:+.1%} from {real}" for key, real in measure(job).items()]
        else:
            parts.append(beside_the_h200(peak, known))
        print(f"  {job}: {', '.join(parts)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["plan", "measure"])
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--gpu", default="H200")
    options = parser.parse_args()
    main(options.jobs, options.gpu, measures=options.action == "measure")
