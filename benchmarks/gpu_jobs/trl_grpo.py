"""TRL's GRPO, which generates in every step."""

import parts
from datasets import Dataset
from transformers import LlamaConfig
from trl import GRPOConfig, GRPOTrainer


def reward(completions, **_):
    return [float(len(text) % 7) for text in completions]


options = parts.arguments(GRPOConfig, parts.batch_size(32), num_generations=4, max_completion_length=128, max_steps=5)
GRPOTrainer(
    parts.language_model(LlamaConfig(**{**parts.SMALL_LM, "num_hidden_layers": 4})),
    reward,
    options,
    train_dataset=Dataset.from_dict({"prompt": parts.texts(64, 20, 200)}),
    processing_class=parts.tokenizer(),
).train()
