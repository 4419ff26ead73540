"""The allocator's setting against fragmentation lowers what torch reserves, and leaves the peak as it is."""

from dataclasses import dataclass

from typing_extensions import Self

from lightning_memviz.changes.base import Change
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.code import Code, Statements, Variable
from lightning_memviz.model.job import Job
from lightning_memviz.model.script import Script


@dataclass(frozen=True)
class ExpandableSegments(Change):
    name = "expandable_segments"
    ends_fragmentation = True

    @classmethod
    def levels(cls, job: Job, script: Script) -> list[Self]:
        if job.captures[0].setup.expandable_segments:
            return []
        return [cls()]

    def ways(self, script: Script, framework: Framework) -> list[Code]:
        """The user's own settings stay."""
        variable, own = next(iter(script.allocator_settings.items()), ("PYTORCH_CUDA_ALLOC_CONF", ""))
        kept = [each for each in own.split(",") if each.strip() and "expandable_segments" not in each]
        value = ",".join([*kept, "expandable_segments:True"])
        line = f'import os\nos.environ["{variable}"] = "{value}"'
        at_the_top = Statements(script.main, "top", "At the top of the script, before torch is imported", line)
        return [[at_the_top], [Variable(variable, value)]]

    def has_worked(self, before: Capture, after: Capture) -> bool:
        return after.setup.expandable_segments
