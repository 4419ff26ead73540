"""This package brings what was recorded to the disk, rank 0, the loggers and the terminal. It does not import torch."""
