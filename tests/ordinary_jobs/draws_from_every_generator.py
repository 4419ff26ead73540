"""It prints a number from each global generator after every step, and reads its settings back."""

import gc
import os
import random
import sys

import numpy as np
import torch
from _parts import mlp, train

model = mlp()
optimizer, names = torch.optim.Adam(model.parameters()), set(os.environ)
for _ in range(5):
    train(model, 1, optimizer)
    print(random.random(), np.random.rand(), torch.rand(()).item())
print(gc.isenabled(), sys.getrecursionlimit(), torch.get_num_threads(), sys.gettrace(), set(os.environ) - names)
