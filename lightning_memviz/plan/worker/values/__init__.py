"""Kernels compute nothing in a plan, so this package answers for them.

What comes from the data alone is true, and is computed on the host. What depends on the weights is made up, and leans
to the larger size. Floating-point data is followed only once a run has shown that the script decides something by it.
"""
