import sys

from common import SILENT, keep, llama, texts
from transformers import Trainer, TrainingArguments

model = llama()
keep(model, "first")
arguments = TrainingArguments(
    per_device_train_batch_size=int(sys.argv[1]), max_steps=4, learning_rate=0.1, optim="sgd", **SILENT
)
trainer = Trainer(model, arguments, train_dataset=texts(32, int(sys.argv[2])))
trainer.train()
keep(model, "last")
