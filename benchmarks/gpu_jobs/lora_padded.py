"""LoRA on Qwen 0.5B, with rows of many lengths and so a padding mask."""

import parts
import peft
import torch
from transformers import Qwen2Config

model = peft.get_peft_model(
    parts.language_model(Qwen2Config(**parts.QWEN_HALF_B)),
    peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.05),
)
parts.train(
    model,
    parts.loader(lambda g: parts.words(50, 600, g), parts.batch_size(4), 40, collate_fn=parts.causal),
    lambda b: model(**b).loss,
    dtype=torch.bfloat16,
)
