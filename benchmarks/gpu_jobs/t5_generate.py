"""T5 whose evaluation generates with beams."""

import parts
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration


def collate(rows):
    return {**parts.causal(rows), "labels": parts.pad([row[:32] for row in rows], -100)}


size = parts.batch_size(8)
options = parts.arguments(
    Seq2SeqTrainingArguments,
    size,
    bf16=True,
    eval_strategy="epoch",
    per_device_eval_batch_size=8 * size,
    predict_with_generate=True,
    generation_max_length=96,
    generation_num_beams=4,
)


def rows(g):
    return parts.words(256, 256, g)


Seq2SeqTrainer(
    T5ForConditionalGeneration(T5Config(decoder_start_token_id=0)),
    options,
    collate,
    parts.Made(rows, 12 * size),
    parts.Made(rows, 8 * size),
    processing_class=parts.tokenizer(),
    compute_metrics=lambda _: {},
).train()
