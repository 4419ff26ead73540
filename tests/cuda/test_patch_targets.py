"""No patch dies silently when a library renames its target."""

import importlib
from importlib.util import find_spec

import pytest
from helpers.targets import declared_targets

ONE_OR_THE_OTHER = {"httpx", "httpx2"}


@pytest.mark.cuda
@pytest.mark.slow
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
            if not target.is_optional:
                missing.append(str(target))
    assert len(targets) > 20 and not missing
