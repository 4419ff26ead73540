"""Saved-tensor hooks keep the activations in half precision."""

import torch
from _parts import mlp, train

with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().half(), lambda packed: packed.float()):
    train(mlp(64, 1024, 1024, 8))
