"""QLoRA: a base model in 4 bits from bitsandbytes, and its 8-bit optimizer."""

import tempfile

import parts
import peft
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, Trainer, TrainingArguments

folder = tempfile.mkdtemp()
AutoModelForCausalLM.from_config(LlamaConfig(**parts.SMALL_LM), dtype=torch.bfloat16).save_pretrained(folder)
four_bits = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
)
model = peft.prepare_model_for_kbit_training(
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits, device_map={"": 0})
)
size = parts.batch_size(8)
Trainer(
    peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules="all-linear")),
    parts.arguments(TrainingArguments, size, bf16=True, optim="adamw_8bit"),
    parts.causal,
    parts.Made(lambda g: parts.words(1024, 1024, g), 12 * size),
).train()
