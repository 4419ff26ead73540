"""Inference alone. Its standard output is a file of JSON lines, and the batches grow."""

import json

import torch
from _parts import batch, mlp

model = mlp(64, 64, 4096).eval()
with torch.inference_mode():
    for rows in range(64, 1024, 64):
        print(json.dumps({"shape": list(model(batch(rows)).shape)}))
