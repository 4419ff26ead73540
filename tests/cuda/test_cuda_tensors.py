"""The tests of operators, shapes and lines, with `device` set to CUDA."""

import cuda_helpers  # noqa: F401 - it sets torch up for the stand-in
import pytest
from test_tensors import *  # noqa: F403

pytestmark = pytest.mark.cuda
