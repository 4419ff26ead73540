import torch
from common import SILENT, keep, llama, texts
from transformers import Trainer, TrainingArguments


class Smoothed(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(inputs["input_ids"], use_cache=False).logits[:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, inputs["labels"][:, 1:].flatten(), label_smoothing=0.1)


model = llama()
keep(model, "first")
arguments = TrainingArguments(per_device_train_batch_size=8, max_steps=4, learning_rate=0.1, optim="sgd", **SILENT)
trainer = Smoothed(model, arguments, train_dataset=texts(32, 512))
trainer.train()
keep(model, "last")
