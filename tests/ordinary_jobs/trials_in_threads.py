"""Trials run side by side in a pool of threads. They take turns, so that the peak is the same in every run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from _parts import batch, mlp

models, inputs = [mlp() for _ in range(3)], batch()
turns = [threading.Semaphore(0) for _ in models]


def trial(number):
    optimizer = torch.optim.SGD(models[number].parameters(), 0.1)
    for _ in range(5):
        turns[number].acquire()
        loss = models[number](inputs).square().mean()
        turns[(number + 1) % 3].release()
        turns[number].acquire()
        loss.backward()
        optimizer.step()
        turns[(number + 1) % 3].release()


turns[0].release()
with ThreadPoolExecutor(3) as pool:
    list(pool.map(trial, range(3)))
