"""BERT in the transformers Trainer: fp16, padding to the longest row, and evaluation."""

import parts
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


def collate(rows):
    return {**parts.causal(rows), "labels": torch.tensor([len(row) % 2 for row in rows])}


size = parts.batch_size(32)
Trainer(
    BertForSequenceClassification(BertConfig()),
    parts.arguments(TrainingArguments, size, fp16=True, eval_strategy="epoch", per_device_eval_batch_size=2 * size),
    collate,
    parts.Made(lambda g: parts.words(20, 400, g), 30 * size),
    parts.Made(lambda g: parts.words(20, 512, g), 8 * size),
).train()
