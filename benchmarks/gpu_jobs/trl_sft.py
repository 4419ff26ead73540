"""TRL's supervised fine-tuning, on text."""

import parts
import torch
from datasets import Dataset
from transformers import LlamaConfig
from trl import SFTConfig, SFTTrainer

size = parts.batch_size(8)
SFTTrainer(
    parts.language_model(LlamaConfig(**parts.SMALL_LM), torch.float32),
    parts.arguments(SFTConfig, size, max_length=1024),
    train_dataset=Dataset.from_dict({"text": parts.texts(20 * size, 100, 1000)}),
    processing_class=parts.tokenizer(),
).train()
