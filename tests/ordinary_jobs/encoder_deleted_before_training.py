"""An encoder makes the features and is deleted. Only then does the trained model need its memory."""

import torch
from _parts import batch, mlp, train


def main():
    model, encoder = mlp(), mlp(64, 2048, 2048, 64).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    with torch.no_grad():
        features = [encoder(batch(8)) for _ in range(2)]
    del encoder
    model(batch(4096)).mean().backward()
    optimizer.step()
    train(model, optimizer=optimizer)
    print(len(features))


main()
