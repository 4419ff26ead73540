"""A language model whose evaluation gathers all its logits on the GPU, as the transformers Trainer does for metrics."""

import parts
from transformers import LlamaConfig, Trainer, TrainingArguments

size, rows = parts.batch_size(8), lambda g: parts.words(256, 256, g)
Trainer(
    parts.language_model(LlamaConfig(**parts.SMALL_LM)),
    parts.arguments(TrainingArguments, size, bf16=True, eval_strategy="epoch"),
    parts.causal,
    parts.Made(rows, 12 * size),
    parts.Made(rows, 160),
    compute_metrics=lambda _: {},
).train()
