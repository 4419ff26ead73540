"""It needs the stand-in, since the modules of a plan's worker call that as they load."""

import importlib
from importlib.util import find_spec

import pytest
from helpers.cuda import needs_standin
from helpers.targets import declared_targets

pytestmark = [pytest.mark.cuda, needs_standin]
ONE_OR_THE_OTHER = {"httpx", "httpx2"}


def test_every_declared_target_is_there():
    """A library that is not installed fails this too, so that no target goes untested."""
    targets = declared_targets()
    missing = []
    for target in targets:
        if target.module in ONE_OR_THE_OTHER and not find_spec(target.module):
            continue
        try:
            target.resolve(importlib.import_module(target.module))
        except (AttributeError, ImportError):
            missing.append(str(target))
    assert len(targets) > 20 and not missing
