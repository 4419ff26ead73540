"""Scripts that get no plan: `unplannable.py NAME`."""

import contextlib
import subprocess
import sys

import lightning as L
import torch
from lightning.pytorch.demos.boring_classes import BoringModel


def train(work, **settings):
    class Model(BoringModel):
        def training_step(self, batch, batch_idx):
            work(batch)
            return super().training_step(batch, batch_idx)

    L.Trainer(**settings).fit(Model())


def square_a_sparse_matrix(batch):
    matrix = torch.eye(4).to_sparse_csr().cuda()
    return matrix @ matrix


def sparse_product():
    train(square_a_sparse_matrix)


def caught_product():
    def work(batch):
        with contextlib.suppress(RuntimeError):
            square_a_sparse_matrix(batch)

    train(work)


def endless():
    def work(batch):
        batch = batch + torch.rand_like(batch)  # a plan knows the data, and not this noise
        while (batch * batch).sum() > 0.5:
            batch = batch / 2

    train(work)


def lacking_collective():
    torch.distributed.init_process_group("gloo")
    torch.distributed.distributed_c10d.recv(torch.ones(1), tag=1)


def on_the_cpu():
    train(print, accelerator="cpu")


def no_trainer():
    pass


def loop_on_the_cpu():
    layer = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters())
    while True:
        layer(layer.weight).sum().backward()
        optimizer.step()


def other_process():
    code = f"import sys; sys.path = {sys.path!r}; import torch; torch.ones(1, device='cuda')"
    subprocess.run([sys.executable, "-S", "-c", code], check=True)


globals()[sys.argv[1]]()
