"""Gives tensors on the stand-in the values that its kernels do not compute.

Small integer and boolean tensors are computed on the CPU. What depends on the weights is a guess, and a size that
depends on a guess is taken at its largest.
"""
