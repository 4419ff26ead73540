"""This module lists the cards that a plan knows, and what a process holds on each outside torch's allocator."""

import re
from dataclasses import dataclass, replace

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.capture import Card
from lightning_memviz.model.plan import Allowance
from lightning_memviz.model.units import GIB

Range = tuple[float, float]  # low and high, in GiB


@dataclass(frozen=True)
class Nccl:
    communicator: Range
    all_to_all: Range  # once, for the connections between all pairs


# Jobs on several RTX 3090s and 4090s held 0.06 to 0.18 GiB more than on one. No figure is known for all-to-all.
_PCIE = Nccl((0.05, 0.25), (0, 0.5))
# 544 to 688 MB on four A100s (NVIDIA/nccl#964). Whole jobs held up to 1.17 GiB more than on one card.
_NVLINK = Nccl((0.5, 1.2), (0, 1.5))
# Eight H100s held 1.06 GB with the context, and 4.34 GB after an all-to-all (NVIDIA/nccl#1685). Three communicators
# took about 6 GB (NVIDIA/nccl#864), and whole jobs held up to 6.4 GiB more than on one card.
_NVLINK_SHARP = Nccl((0.3, 2.15), (0, 3.05))


@dataclass(frozen=True)
class Gpu:
    name: str
    card: Card
    capacity: int
    context: Range
    nccl: Nccl

    def allowance(self, communicators: int, *, uses_all_to_all: bool) -> Allowance:
        parts = [self.context]
        parts += [self.nccl.communicator] * communicators
        if uses_all_to_all:
            parts.append(self.nccl.all_to_all)
        lows, highs = zip(*parts, strict=True)
        return Allowance(int(sum(lows) * GIB), int(sum(highs) * GIB), "estimate")


def _gpu(name: str, real_name: str, capability: int, processors: int, gib: float, context: Range, nccl: Nccl) -> Gpu:
    return Gpu(name, Card(real_name, capability, processors), int(gib * GIB), context, nccl)


# The capacity is the lowest that CUDA was seen to report, with ECC on where that is the default. Both it and the
# context's size are from users' out-of-memory messages, of which each row names one on GitHub. The high figure for
# the context has room for more kernels than those jobs had loaded.
GPUS = (
    # Zheng-Chong/CatVTON#133
    _gpu("T4", "Tesla T4", 75, 40, 14.56, (0.13, 0.25), _PCIE),
    # No thread; programs that printed get_device_properties gave 16,130 and 16,160 MiB.
    _gpu("V100-16GB", "Tesla V100-SXM2-16GB", 70, 80, 15.75, (0.3, 0.5), _NVLINK),
    # liucongg/ChatGLM-Finetuning#73
    _gpu("V100-32GB", "Tesla V100-SXM2-32GB", 70, 80, 31.74, (0.3, 0.5), _NVLINK),
    # Comfy-Org/ComfyUI#10246 has 22.28, and other messages 22.03.
    _gpu("L4", "NVIDIA L4", 89, 58, 22.03, (0.2, 0.35), _PCIE),
    # zai-org/CogVLM#236
    _gpu("A10", "NVIDIA A10", 86, 72, 21.99, (0.22, 0.35), _PCIE),
    # XavierXiao/Dreambooth-Stable-Diffusion#18 has 22.20, and other messages 22.06.
    _gpu("A10G", "NVIDIA A10G", 86, 80, 22.06, (0.22, 0.35), _PCIE),
    # GaoLii/DSP#10 has 23.70, and other messages from 23.43.
    _gpu("RTX-3090", "NVIDIA GeForce RTX 3090", 86, 82, 23.43, (0.3, 0.65), _PCIE),
    # Soul-AILab/SoulX-FlashTalk#5 has 23.52, and other messages from 23.43.
    _gpu("RTX-4090", "NVIDIA GeForce RTX 4090", 89, 128, 23.43, (0.44, 0.65), _PCIE),
    # TrajectoryCrafter/TrajectoryCrafter#20
    _gpu("RTX-5090", "NVIDIA GeForce RTX 5090", 120, 170, 31.36, (0.49, 0.75), _PCIE),
    # No thread; programs that printed get_device_properties gave 48,676 MiB.
    _gpu("RTX-A6000", "NVIDIA RTX A6000", 86, 84, 47.53, (0.25, 0.45), _PCIE),
    # No thread; programs that printed get_device_properties gave 45,416 MiB. The context is the RTX A6000's.
    _gpu("A40", "NVIDIA A40", 86, 84, 44.35, (0.25, 0.45), _PCIE),
    # NVlabs/Eagle#68
    _gpu("L40", "NVIDIA L40", 89, 142, 44.39, (0.41, 0.6), _PCIE),
    # stepfun-ai/Step-Video-T2V#8 has 44.42, and other messages from 44.39.
    _gpu("L40S", "NVIDIA L40S", 89, 142, 44.39, (0.41, 0.6), _PCIE),
    # TianheWu/CoSeR#10 has 39.50, and bottlerocket-os/bottlerocket#3873 has 39.39.
    _gpu("A100-40GB", "NVIDIA A100-SXM4-40GB", 80, 108, 39.39, (0.41, 0.6), _NVLINK),
    # HiDream-ai/VAREdit#6 has 79.25, and other messages from 79.14.
    _gpu("A100-80GB", "NVIDIA A100-SXM4-80GB", 80, 108, 79.14, (0.4, 0.6), _NVLINK),
    # vllm-project/vllm#27508 has 79.11, and other messages from 79.10.
    _gpu("H100", "NVIDIA H100 80GB HBM3", 90, 132, 79.10, (0.6, 0.85), _NVLINK_SHARP),
    # ali-vilab/VACE#56
    _gpu("H100-NVL", "NVIDIA H100 NVL", 90, 132, 93.00, (0.6, 0.85), _NVLINK),
    # This and the B200: ai-bot-pro/achatbot, deploy/modal/src/llm/vllm/vlm/skywork_r1v.py.
    # Other messages have 139.72. The context was measured: 0.62 to 0.84 GiB in 47 jobs, and the H100 has the same chip.
    _gpu("H200", "NVIDIA H200", 90, 132, 139.72, (0.6, 0.85), _NVLINK_SHARP),
    # It has the H200's chip and memory, with the links of the H100 NVL. No message of its own was found.
    _gpu("H200-NVL", "NVIDIA H200 NVL", 90, 132, 139.72, (0.6, 0.85), _NVLINK),
    _gpu("B200", "NVIDIA B200", 100, 148, 178.35, (0.7, 0.9), _NVLINK_SHARP),
)
_MEMORY = re.compile(r"(?:(?<=[\s_(-])|(?<=[av]100))(\d{2,3})[\s_-]?g(?:i?b)?\)?(?![a-z0-9])")
_FILLER = re.compile(r"nvidia|tesla|geforce|rtx|sxm\d?(?!\d)|pci-?e|hbm\d?e?|mega|tensor core|gpu|[\s_-]")
_LEAST_SHARE = 0.88  # of its advertised memory that CUDA reports for any of the cards


def find_gpus(names: str) -> list[Gpu]:
    """Takes "all", or names with commas between them."""
    if names.strip().lower() == "all":
        return sorted(GPUS, key=lambda gpu: gpu.capacity)
    return list(dict.fromkeys(find_gpu(name.strip()) for name in names.split(",")))


def find_gpu(name: str) -> Gpu:
    """Returns the card of that name. Without its memory, a name means the smaller card, so that a fit is safe.

    Case, separators and the maker's words do not matter: `NVIDIA A100-SXM4-80GB` is `a100 80g`.
    """
    model, gigabytes = _model_and_memory(name)
    for gpu in GPUS:
        own_model, _ = _model_and_memory(gpu.name)
        if not gigabytes and own_model == model:
            return gpu
        has_that_memory = _LEAST_SHARE * gigabytes <= gpu.capacity / GIB <= gigabytes
        if has_that_memory and own_model in (model, f"{model}nvl"):
            return gpu
    known = ", ".join(gpu.name for gpu in GPUS)
    raise MemvizError(f"unknown GPU {name!r}. For another card, give the nearest and --memory. Known: {known}")


def gpu_of(card: Card) -> Gpu:
    """Returns a real run's card, with the other figures of the nearest that we know."""
    near = min(GPUS, key=lambda gpu: (gpu.card.name != card.name, abs(gpu.card.capability - card.capability)))
    if near.card.name == card.name:
        return replace(near, card=card)
    return replace(near, name=card.name, card=card)


def _model_and_memory(name: str) -> tuple[str, int]:
    """The memory is in gigabytes, and 0 if the name has none."""
    memory = _MEMORY.search(name.lower())
    model = _FILLER.sub("", _MEMORY.sub("", name.lower())).replace("(", "")
    if not memory:
        return model, 0
    return model, int(memory[1])
