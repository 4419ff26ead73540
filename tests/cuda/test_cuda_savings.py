"""The tests of test_savings.py, on CUDA."""

import cuda_helpers  # noqa: F401 - it sets torch up for the stand-in
import pytest
from test_savings import *  # noqa: F403

pytestmark = pytest.mark.cuda
