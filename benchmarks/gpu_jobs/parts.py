"""What the jobs share: made-up data, loops and sizes of model. The first argument of a job is its batch size."""

import sys
import tempfile

import torch
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
STEPS = 12


def batch_size(default):
    return int(sys.argv[1]) if len(sys.argv) > 1 else default


class Made(Dataset):
    """Each item is made on demand, and is the same in every run."""

    def __init__(self, make, count):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(torch.Generator().manual_seed(index))


def loader(make, size, steps=STEPS, **options):
    return DataLoader(Made(make, size * steps), batch_size=size, **options)


def between(low, high, g):
    return int(torch.randint(low, high + 1, (), generator=g))


def image(side=224, classes=1000):
    return lambda g: (torch.rand(3, side, side, generator=g), between(0, classes - 1, g))


def words(low, high, g, vocabulary=30000):
    return torch.randint(5, vocabulary, (between(low, high, g),), generator=g)


def pad(rows, value=0):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)


def causal(rows):
    return {
        "input_ids": pad(rows),
        "attention_mask": pad([torch.ones_like(row) for row in rows]),
        "labels": pad(rows, -100),
    }


def to_gpu(batch):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.cuda(non_blocking=True), batch)


def train(model, data, loss_of, optimizer=None, dtype=None, after=None):
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    scaler = torch.amp.GradScaler(enabled=dtype is torch.float16, init_scale=256)
    model.train()
    for step, batch in enumerate(data):
        with torch.autocast("cuda", dtype=dtype, enabled=dtype is not None):
            loss = loss_of(to_gpu(batch))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if after:
            after()
        print(f"step {step} loss {loss.item():.6f}")


def fit(net, data, loss_of, validation=None, optimizer=torch.optim.AdamW, **options):
    import lightning as L

    class Task(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            loss = loss_of(self.net, batch)
            self.log("loss", loss, batch_size=1)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", loss_of(self.net, batch), batch_size=1)

        def configure_optimizers(self):
            return optimizer(self.parameters(), lr=1e-4)

    L.Trainer(
        max_epochs=1,
        accelerator="cuda",
        devices=1,
        enable_progress_bar=False,
        enable_checkpointing=False,
        default_root_dir=tempfile.mkdtemp(),
        **options,
    ).fit(Task().train(), data, validation)


def arguments(kind, size, **options):
    return kind(
        output_dir=tempfile.mkdtemp(),
        per_device_train_batch_size=size,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        num_train_epochs=1,
        **options,
    )


LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
QWEN_HALF_B = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
SMALL_LM = {
    "vocab_size": 32000,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "pad_token_id": 0,
    "eos_token_id": 1,
}


def language_model(config, dtype=torch.bfloat16, **options):
    from transformers import AutoModelForCausalLM

    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, **options)


def tokenizer(vocabulary=32000):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(
        models.WordLevel({"<pad>": 0, "<eos>": 1, "<unk>": 2, **{f"w{i}": i for i in range(3, vocabulary)}}, "<unk>")
    )
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")


def texts(count, low, high, seed=0):
    g = torch.Generator().manual_seed(seed)
    return ["".join(f" w{word}" for word in words(low, high, g).tolist()) for _ in range(count)]
