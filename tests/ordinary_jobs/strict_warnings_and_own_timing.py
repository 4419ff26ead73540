"""Warnings are errors, logging goes to the standard output, and cProfile counts the script's own calls."""

import cProfile
import logging
import pstats
import sys
import warnings

from _parts import mlp, train

warnings.simplefilter("error")
logging.basicConfig(stream=sys.stdout, level=logging.DEBUG, format="%(name)s %(message)s")
with cProfile.Profile() as profile:
    train(mlp())
logging.info("%d batches", sum(calls for key, (calls, *_) in pstats.Stats(profile).stats.items() if key[2] == "batch"))
