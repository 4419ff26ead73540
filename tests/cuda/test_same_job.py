"""The ordinary jobs on CUDA."""

import pytest
from integration.test_same_job import *  # noqa: F403

pytestmark = pytest.mark.cuda
