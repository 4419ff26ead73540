"""A mixture of 32 experts."""

import parts
from transformers import Qwen3MoeConfig

model = parts.language_model(
    Qwen3MoeConfig(
        **parts.SMALL_LM, num_experts=32, num_experts_per_tok=4, moe_intermediate_size=512, output_router_logits=True
    )
)
parts.train(
    model,
    parts.loader(lambda g: parts.words(1024, 1024, g), parts.batch_size(8), collate_fn=parts.causal),
    lambda b: model(**b).loss,
)
