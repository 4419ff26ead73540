"""Llama with Liger's Triton kernels and its fused loss."""

import parts
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig

apply_liger_kernel_to_llama()
model = parts.language_model(LlamaConfig(**{**parts.SMALL_LM, "vocab_size": 128256}))
parts.train(
    model,
    parts.loader(lambda g: parts.words(2048, 2048, g), parts.batch_size(8), collate_fn=parts.causal),
    lambda b: model(**b).loss,
)
