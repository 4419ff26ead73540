"""A full fine-tune of Llama 1B in the transformers Trainer, with checkpointing and accumulation."""

import parts
from transformers import LlamaConfig, Trainer, TrainingArguments

size = parts.batch_size(2)
Trainer(
    parts.language_model(LlamaConfig(**parts.LLAMA_1B)),
    parts.arguments(TrainingArguments, size, bf16=True, gradient_checkpointing=True, gradient_accumulation_steps=2),
    parts.causal,
    parts.Made(lambda g: parts.words(1024, 1024, g), 12 * size),
).train()
