"""The tests of DeepSpeed, with `device` set to CUDA."""

import pytest
from test_deepspeed import *  # noqa: F403

pytestmark = pytest.mark.cuda
