"""Imports torchmetrics as if the optional packages that no test uses through it were not installed.

Lightning imports torchmetrics, which would load them all. That is 40% of the start of each process of the tests.
"""

from unittest import mock

from lightning_utilities.core.imports import RequirementCache

UNUSED = ("matplotlib", "scipy", "transformers")
_is_installed = RequirementCache.__bool__


def _is_wanted(package):
    return not (package.requirement or "").startswith(UNUSED) and _is_installed(package)


with mock.patch.object(RequirementCache, "__bool__", _is_wanted):
    import torchmetrics  # noqa: F401
