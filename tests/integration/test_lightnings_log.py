"""The callback imports both of Lightning's packages, and each of them takes over a log that they share."""

import subprocess
import sys

import pytest

SCRIPT = """
import {package}
from lightning_utilities.core import rank_zero
before = rank_zero.log, rank_zero.rank_zero_deprecation_category
from lightning_memviz import MemoryVizCallback
assert (rank_zero.log, rank_zero.rank_zero_deprecation_category) == before
"""


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightnings_messages_stay_with_the_package_that_the_job_imported(package):
    subprocess.run([sys.executable, "-c", SCRIPT.format(package=package)], check=True)
