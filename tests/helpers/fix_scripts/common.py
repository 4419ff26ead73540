"""What the jobs for `plan --fix` share. Each is planned for a GPU, and really trains on the CPU."""

import os

import torch
from torch import nn
from torch.utils.data import TensorDataset

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
SILENT = {"output_dir": "out", "report_to": [], "save_strategy": "no", "disable_tqdm": True}
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm, self.linear, self.dropout = nn.LayerNorm(width), nn.Linear(width, width), nn.Dropout(dropout)

    def forward(self, rows):
        return rows + self.dropout(nn.functional.gelu(self.linear(self.norm(rows))))


class Net(nn.Module):
    def __init__(self, width, depth, dropout=0.0):
        super().__init__()
        self.stem, self.head = nn.Linear(4, width), nn.Linear(width, 4)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))

    def forward(self, rows):
        rows = self.stem(rows)
        for block in self.blocks:
            rows = block(rows)
        return self.head(rows)


def deep(dropout=0.0):
    """Its activations take most of the memory, with samples of 2,048 rows."""
    return Net(64, 8, dropout)


def wide():
    """Its weights, of 64 MiB, take most of the memory."""
    return Net(1024, 16)


def pairs(count, rows):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(*torch.randn(2, count, rows, 4, generator=generator))


def llama(**sizes):
    import transformers

    usual = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **usual | sizes))


def texts(count, length):
    """Each has a prompt of another length, which is left out of the loss."""
    found = []
    for at, ids in enumerate(torch.randint(256, (count, length), generator=torch.Generator().manual_seed(1))):
        found.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < at % 7 * length // 8, -100)})
    return found


def join_the_group():
    torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    return torch.distributed.get_rank()


def keep(model, name):
    """Saves the whole weights and buffers, as "first" or "last"."""
    if DEVICE == "cuda":
        return
    tensors = [each.detach() for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()]
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]
    if os.environ.get("RANK", "0") == "0":
        torch.save(torch.cat([each.flatten() for each in whole]), f"{name}.pt")
    if name == "last" and torch.distributed.is_initialized():
        torch.distributed.barrier()
        os._exit(0)  # gloo's threads can abort an ordinary exit
