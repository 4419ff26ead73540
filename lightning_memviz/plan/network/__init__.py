"""Keeps a plan from changing anything over the network.

`overlay/network.c` refuses connections. This package lets Python's HTTP clients through for the requests that read.
"""
