"""A compiled GPT-2 with a fused optimizer."""

import parts
import torch
from transformers import GPT2Config

model = torch.compile(parts.language_model(GPT2Config(n_layer=4, vocab_size=50304, use_cache=False), torch.float32))
parts.train(
    model,
    parts.loader(lambda g: parts.words(1024, 1024, g), parts.batch_size(12)),
    lambda x: model(input_ids=x, labels=x).loss,
    torch.optim.AdamW(model.parameters(), fused=True),
    torch.bfloat16,
)
