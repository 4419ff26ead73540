"""The changes that could help this job, the cheapest first, and what each level of them is."""

from statistics import mean
from typing import Any

from lightning_memviz.findings import remedies_for
from lightning_memviz.findings.activations_dominate import LargeActivations
from lightning_memviz.findings.estimates import is_float32
from lightning_memviz.findings.large_logits import LargeLogits
from lightning_memviz.findings.what_if import advised_batches
from lightning_memviz.model.job import Job
from lightning_memviz.model.labels import ACTIVATIONS, PARAMETERS, TRAIN, VALIDATE
from lightning_memviz.model.view import TableView
from lightning_memviz.plan.fix.search import EXPANDABLE, Choice, Option
from lightning_memviz.plan.protocol import Changes, Script

REPLAYED = {  # the finding whose replay each of these has
    "fused_optimizer": "optimizer_temporaries",
    "free_gradients": "stale_gradients",
    "ddp_bucket_views": "ddp_bucket_copy",
    "reduce_each_batch": "whole_gradients",
    "chunked_loss": "large_logits",
}
_ESTIMATED = ("smaller_evaluation_batch", "smaller_batch", "sharding", "lower_precision", "more_gpus")
_MOST_GPUS, _MOST_TIMES_THE_GPUS = 64, 8


class Candidates:
    """Attributes:
    values: By the name of each option, what each of its levels stands for.
    out_of_reach: The same for those that cannot be applied from outside this script.
    """

    def __init__(self, job: Job, script: Script, capability: int) -> None:
        self.script, self.world_size = script, job.world_size
        self.batches = advised_batches(job)
        self.setup = setup = self.batches[0].capture.setup
        self.remedies = {remedy.code: remedy for remedy in remedies_for(job)}
        self.is_sharded = len(setup.fsdp_units) > 1 or setup.bucket_elements > 0
        self.blocks, self.sequence = self._blocks()
        steps = [each.trace.position.step for each in self.batches if each.trace.position.stage == TRAIN]
        self.accumulates = script.accumulation > 1 or len({*steps}) < len(steps)

        has_a_trainer, is_ddp = script.loop in ("lightning", "transformers"), job.world_size > 1 and not self.is_sharded
        takes_settings = has_a_trainer or script.loop == "fabric"
        can_shard = bool(script.blocks) and (takes_settings or (script.loop == "torch" and is_ddp))
        logits = self.remedies["large_logits"].details if "large_logits" in self.remedies else None
        is_transformers_loss = isinstance(logits, LargeLogits) and "loss_utils.py" in logits.source
        once = [1]
        found: list[tuple[str, list[Any], bool]] = [
            ("fused_optimizer", once * bool(setup.unfused_optimizers), True),
            ("free_gradients", once * (script.loop != "transformers" and not setup.bucket_elements), True),
            ("ddp_bucket_views", once * setup.ddp_copies_gradients, True),
            (EXPANDABLE, once * (not setup.expandable_segments), True),
            ("reduce_each_batch", once * (bool(setup.fsdp_units) or (can_shard and not self.is_sharded)), True),
            ("smaller_evaluation_batch", self._smaller(VALIDATE), bool(script.batch_sizes.get(VALIDATE))),
            ("smaller_batch", self._smaller(TRAIN), bool(script.batch_sizes.get(TRAIN))),
            ("chunked_loss", once * bool(logits), is_transformers_loss and script.language_model is not None),
            ("checkpointing", list(range(1, len(self.blocks) + 1)), True),
            ("sharding", once * is_ddp, can_shard),
            ("lower_precision", self._precisions(capability), takes_settings),
            ("more_gpus", self._gpu_counts(), self.is_sharded or can_shard),
        ]
        found.sort(key=lambda each: self.changes_results(each[0]))
        self.values = {name: values for name, values, can_apply in found if values and can_apply}
        self.out_of_reach = {name: values for name, values, can_apply in found if values and not can_apply}
        self.options = [Option(name, len(values), name in _ESTIMATED) for name, values in self.values.items()]

    def changes_results(self, name: str) -> bool:
        return name in ("lower_precision", "more_gpus") or (name == "smaller_batch" and self.script.has_batch_norm)

    def chosen(self, choice: Choice) -> dict[str, Any]:
        """The value of each change. More GPUs for a job on one come with sharding."""
        levels = zip(self.values.items(), choice, strict=True)
        found = {name: values[level - 1] for (name, values), level in levels if level}
        return {**found, "sharding": 1} if "more_gpus" in found and self.world_size == 1 else found

    def alone(self, name: str) -> Choice:
        return tuple(option.levels * (option.name == name) for option in self.options)

    def changes(self, choice: Choice) -> Changes:
        return self.changes_of(self.chosen(choice))

    def changes_of(self, chosen: dict[str, Any]) -> Changes:
        script, changes = self.script, Changes(list(chosen))
        for stage, name in ((TRAIN, "smaller_batch"), (VALIDATE, "smaller_evaluation_batch")):
            if name in chosen:
                changes.batch_sizes[stage] = chosen[name]
        if "smaller_batch" in chosen:
            changes.accumulation = script.accumulation * self.batch_size(TRAIN) // chosen["smaller_batch"]
        if self.sequence and "checkpointing" in chosen:
            changes.sequence = self.sequence.parent, len(self.sequence.segments) + 1
        else:
            changes.checkpointed = [name for (name, *_) in self.blocks[: chosen.get("checkpointing", 0)]]
        changes.language_model, changes.units = script.language_model, list(dict.fromkeys(script.blocks.values()))
        changes.precision, changes.gpus = chosen.get("lower_precision", ""), chosen.get("more_gpus", 0)
        return changes

    def batch_size(self, stage: str) -> int:
        seen = [each.trace.position.batch_size or 1 for each in self.batches if each.trace.position.stage == stage]
        return (self.script.batch_sizes.get(stage) or max(seen)) if seen else 1

    def _smaller(self, stage: str) -> list[int]:
        """Training keeps its global batch, so those are divisors."""
        size = self.batch_size(stage)
        if stage != TRAIN:
            return [size >> shift for shift in range(1, size.bit_length())]
        return [each for each in range(size // 2, 0, -1) if not size % each]

    def _blocks(self) -> tuple[list[list[str]], Any]:
        """Those of the stack with the most activations first. A sequence of plain layers counts as one block."""
        trained = next((each for each in self.batches if each.trace.position.stage == TRAIN), None)
        if not trained:
            return [], None
        tree = trained.tree(ACTIVATIONS, maxima=True)
        held = {name: node.total_bytes for name in self.script.blocks if (node := tree.find(name))}
        if len(held) > 1:
            stacks: dict[str, list[int]] = {}
            for name, size in held.items():
                stacks.setdefault(name.rpartition(".")[0], []).append(size)
            return [[name] for name in sorted(held, key=lambda name: -mean(stacks[name.rpartition(".")[0]]))], None
        remedy = self.remedies.get("activations_dominate")
        if not remedy or not isinstance(remedy.details, LargeActivations):
            return [], None
        way = remedy.details.checkpointing
        return ([[way.parent]] * bool(way.segments), way) if way.how == "sequential" else (way.segments, None)

    def _precisions(self, capability: int) -> list[str]:
        view = TableView(self.batches[0].table)
        sizes = view.blocks.size * (view.blocks.category == PARAMETERS)
        if 4 * sizes[is_float32(view)].sum() < sizes.sum():
            return []
        mixed, whole = ("bf16-mixed", ["bf16-true"]) if capability >= 80 else ("16-mixed", [])
        return [mixed] * (not self.script.is_mixed) + whole

    def _gpu_counts(self) -> list[int]:
        most = max(_MOST_GPUS, _MOST_TIMES_THE_GPUS * self.world_size)
        counts = (2**power for power in range(1, most.bit_length()))
        return [count for count in counts if count > self.world_size]
