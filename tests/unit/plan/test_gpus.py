"""The cards that a plan knows."""

import pytest
from helpers.facts import capture_with_every_kind
from helpers.tables import Row, capture_of, table

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.capture import Card
from lightning_memviz.model.job import Job
from lightning_memviz.model.plan import Allowance
from lightning_memviz.plan.gpus import GPUS, find_gpu, gpu_of
from lightning_memviz.plan.machine import machine_like


def test_cards_as_people_and_nvidia_smi_name_them():
    names = {"Tesla T4": "T4", "NVIDIA A100-SXM4-80GB": "A100-80GB", "a100": "A100-40GB", "4090": "RTX-4090"}
    names |= {"NVIDIA H100 80GB HBM3": "H100", "h100_nvl": "H100-NVL", "NVIDIA A100-PCIE-40GB": "A100-40GB"}
    names |= {"a100 40g": "A100-40GB", "RTX 4090 24GB": "RTX-4090", "NVIDIA H200 NVL": "H200-NVL", "a10g": "A10G"}
    names |= {"nvidia-h100-mega-80gb": "H100", "A100 (80 GB)": "A100-80GB", "a10080gb": "A100-80GB", "A10 24G": "A10"}
    names |= {"H100 94GB": "H100-NVL", "nvidia-tesla-v100": "V100-16GB", "H200 141GB": "H200", "B200 180GB": "B200"}
    assert {name: find_gpu(name).name for name in names} == names


@pytest.mark.parametrize("name", ["A100 20GB", "RTX 4090 48GB", "H20", ""])
def test_another_card_is_not_taken_for_a_known_one(name):
    with pytest.raises(MemvizError, match="unknown GPU"):
        find_gpu(name)


def test_each_card_is_found_by_its_real_name():
    assert [find_gpu(gpu.card.name) for gpu in GPUS] == [gpu_of(gpu.card) for gpu in GPUS] == list(GPUS)


@pytest.mark.parametrize(
    ("name", "communicators", "all_to_all", "seen"),
    [
        ("T4", 0, False, 0.16),
        ("RTX-3090", 1, False, 0.73),
        ("A100-40GB", 1, False, 1.58),
        ("A100-80GB", 1, False, 1.07),
        ("H100", 1, False, 1.7),
        ("H100", 1, True, 4.04),
        ("H100", 3, False, 7.1),
    ],
)
def test_the_allowance_spans_what_real_jobs_held(name, communicators, all_to_all, seen):
    allowance = find_gpu(name).allowance(communicators, uses_all_to_all=all_to_all)
    assert allowance.low <= seen * 2**30 <= allowance.high


def real_run(card, **setup):
    measured = table("forward", Row(1, "parameters"))
    measured.outside = 2**30
    return Job([capture_of(measured, **{"device": "cuda:0", "capacity_bytes": 2**35, "card": card, **setup})])


def test_a_machine_like_a_real_run_on_one_gpu_still_needs_nccl():
    job = real_run(Card("NVIDIA A800", 80, 108))
    assert machine_like(job, "run", None).allowance() == Allowance(int(0.41 * 2**30), 2**30, "shared GPU")
    job.captures[0].setup.neighbour_bytes = 0
    machine = machine_like(job, "run", None)
    assert (machine.gpu.name, machine.gpu.capacity) == ("NVIDIA A800", 2**35)
    assert machine.allowance() == Allowance(2**30, 2**30, "real run")
    assert machine.allowance(1) == Allowance(int(1.5 * 2**30), int(2.2 * 2**30), "estimate")


def test_runs_that_tell_too_little():
    assert machine_like(real_run(None), "run", find_gpu("T4")).gpu.name == "T4"
    with pytest.raises(MemvizError, match="Give that with --gpu"):
        machine_like(real_run(None), "run", None)
    with pytest.raises(MemvizError, match="on a CUDA GPU"):
        machine_like(real_run(None, device="cpu"), "run", None)
    with pytest.raises(MemvizError, match="is a plan"):
        machine_like(Job([capture_with_every_kind()]), "run", None)
