"""Llama 3.1's architecture, with the precision and the checkpointing of torchtitan's published benchmark."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

VOCABULARY, HEAD_WIDTH, KEY_HEADS = 128256, 128, 8
aten = torch.ops.aten
ALWAYS_KEPT = {
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    torch.ops._c10d_functional.reduce_scatter_tensor.default,
}


@dataclass
class Size:
    depth: int
    width: int
    hidden: int


SIZES = {"8B": Size(32, 4096, 14336), "70B": Size(80, 8192, 28672)}


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        exact = x.float()
        return (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


def rotate(x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, KEY_HEADS * HEAD_WIDTH, bias=False) for _ in range(2))

    def forward(self, x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD_WIDTH)) for layer in (self.query, self.key, self.value))
        q, k = rotate(q, turns), rotate(k, turns)
        k, v = (each.unsqueeze(3).expand(-1, -1, -1, q.shape[2] // k.shape[2], -1).flatten(2, 3) for each in (k, v))
        mixed = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(size.width, size.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def keep_attention_and_every_other_product():
    products: Counter[bool] = Counter()

    def policy(context, op, *args, **kwargs) -> CheckpointPolicy:
        products[context.is_recompute] += op == aten.mm.default
        is_kept = op in ALWAYS_KEPT or (op == aten.mm.default and products[context.is_recompute] % 2 == 1)
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


class Block(nn.Module):
    def __init__(self, size: Size, selective: bool) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(size.width), Attention(size.width)
        self.mlp_norm, self.mlp = RMSNorm(size.width), FeedForward(size)
        policy = {"context_fn": keep_attention_and_every_other_product} if selective else {}
        self.checkpoint = partial(checkpoint, use_reentrant=False, preserve_rng_state=False, **policy)

    def forward(self, x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        return self.checkpoint(self.compute, x, turns)

    def compute(self, x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x), turns)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, size: Size, selective: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, size.width)
        self.blocks = nn.ModuleList(Block(size, selective) for _ in range(size.depth))
        self.norm = RMSNorm(size.width)
        self.head = nn.Linear(size.width, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        speeds = 500_000 ** -(torch.arange(0, HEAD_WIDTH, 2, device=tokens.device) / HEAD_WIDTH)
        angles = torch.arange(tokens.shape[1], device=tokens.device).outer(speeds).unsqueeze(1)
        turns = torch.polar(torch.ones_like(angles), angles)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, turns)
        return self.head(self.norm(x))
