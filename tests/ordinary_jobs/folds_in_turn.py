"""Each fold of a cross-validation makes a larger model, and the one before it is gone by then."""

from _parts import mlp, train

for fold in range(1, 4):
    train(mlp(64, 1024 * fold, 8), steps=2)
