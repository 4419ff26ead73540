"""DeepSpeed's ZeRO 3 on one rank, under Lightning."""

import parts
from transformers import LlamaConfig, LlamaForCausalLM

parts.fit(
    LlamaForCausalLM(LlamaConfig(**parts.SMALL_LM)),
    parts.loader(lambda g: parts.words(1024, 1024, g), parts.batch_size(8)),
    lambda net, x: net(input_ids=x, labels=x).loss,
    strategy="deepspeed_stage_3",
    precision="bf16-mixed",
)
