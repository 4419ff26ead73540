from common import keep, llama, texts
from transformers import HfArgumentParser, Trainer, TrainingArguments

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
model = llama()
keep(model, "first")
Trainer(model, arguments, train_dataset=texts(32, 512)).train()
keep(model, "last")
