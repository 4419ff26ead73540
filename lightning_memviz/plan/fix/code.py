"""Each change as code to paste, in the terms of the script's own loop. `plan/worker/changes/` applies the same."""

from importlib import resources
from typing import Any

from lightning_memviz.model.labels import TRAIN, VALIDATE
from lightning_memviz.model.plan import Edit
from lightning_memviz.plan.fix.candidates import Candidates
from lightning_memviz.plan.fix.search import Choice
from lightning_memviz.plan.protocol import GPUS_A_NODE, Changes, Script

_OWNERS = {"lightning": "Trainer", "fabric": "Fabric", "transformers": "TrainingArguments"}
_NUMBERED = ("smaller_batch", "smaller_evaluation_batch", "checkpointing", "more_gpus")
_CLIPPING = """# In the LightningModule:
def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
    self.trainer.model.clip_grad_norm_(gradient_clip_val)"""
_OUT_OF_REACH = {
    "chunked_loss": "# Run the output layer and the loss on 8 chunks of rows, each through torch.utils.checkpoint.",
    "sharding": "# Wrap the model with FSDP in place of DDP, with one unit for each block.",
    "lower_precision": 'with torch.autocast("cuda", torch.bfloat16):\n    ...  # forward and the loss',
    "more_gpus": "# Start the script with torchrun, and wrap the model with FSDP, with one unit for each block.",
}


def edits(candidates: Candidates, choice: Choice, failure: str = "") -> list[Edit]:
    chosen = candidates.chosen(choice)
    code = _Snippets(candidates, candidates.changes_of(chosen))
    return [_edit(candidates, name, value, getattr(code, name)(), failure) for name, value in chosen.items()]


def advice(candidates: Candidates) -> list[Edit]:
    """The changes that cannot be applied from outside, each at its first level."""
    found = []
    for name, (value, *_) in candidates.out_of_reach.items():
        code = _OUT_OF_REACH.get(name) or getattr(_Snippets(candidates, candidates.changes_of({name: value})), name)()
        found.append(_edit(candidates, name, value, code, ""))
    return found


def _edit(candidates: Candidates, name: str, value: Any, code: str, failure: str) -> Edit:
    return Edit(name, code, value if name in _NUMBERED else 0, candidates.changes_results(name), failure)


class _Snippets:
    """It has a method of each change's name. Three dots stand for the arguments that the script has already."""

    def __init__(self, candidates: Candidates, changes: Changes) -> None:
        self._candidates, self._changes = candidates, changes
        self._script: Script = candidates.script
        self._loop, self._owner = self._script.loop.replace("deepspeed", "torch"), _OWNERS.get(self._script.loop, "")

    def fused_optimizer(self) -> str:
        names = dict.fromkeys(self._candidates.setup.unfused_optimizers)
        if self._loop == "transformers" and "AdamW" in names:
            return 'TrainingArguments(..., optim="adamw_torch_fused")'
        foreach = ", foreach=None" * bool(self._candidates.setup.foreach_optimizers)
        return "\n".join(f"torch.optim.{name}(..., fused=True{foreach})" for name in names)

    def free_gradients(self) -> str:
        if self._loop != "lightning" or self._script.steps_itself:
            return "optimizer.zero_grad()  # right after optimizer.step()"
        return (
            "# In the LightningModule:\n"
            "def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):\n"
            "    super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)\n"
            "    optimizer.zero_grad()"
        )

    def ddp_bucket_views(self) -> str:
        if self._loop == "torch":
            return "DistributedDataParallel(..., gradient_as_bucket_view=True)"
        if self._loop == "accelerate":
            handler = "DistributedDataParallelKwargs(gradient_as_bucket_view=True)"
            return (
                f"from accelerate import DistributedDataParallelKwargs\nAccelerator(..., kwargs_handlers=[{handler}])"
            )
        if self._loop == "transformers":
            return "trainer.accelerator.ddp_handler.gradient_as_bucket_view = True  # before trainer.train()"
        return self._strategy("DDPStrategy", "gradient_as_bucket_view=True")

    def expandable_segments(self) -> str:
        setting = 'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"'
        return f"# At the top of the script, before torch is imported:\nimport os\n{setting}"

    def reduce_each_batch(self) -> str:
        return {
            "lightning": "# Before trainer.fit():\nimport contextlib\n"
            "trainer.strategy.block_backward_sync = contextlib.nullcontext",
            "transformers": "TrainingArguments(..., "
            'accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": True}})',
            "fabric": "fabric.no_backward_sync(model, enabled=False)  # in place of the one that you have",
            "accelerate": "accelerator.gradient_state.plugin_kwargs.update(sync_each_batch=True)",
        }.get(self._loop, "# Leave out model.no_sync() and set_requires_gradient_sync(False).")

    def smaller_evaluation_batch(self) -> str:
        size = self._changes.batch_sizes[VALIDATE]
        if self._loop == "transformers":
            return f"TrainingArguments(..., per_device_eval_batch_size={size})"
        return f"DataLoader(..., batch_size={size})  # for validation"

    def smaller_batch(self) -> str:
        size, count = self._changes.batch_sizes[TRAIN], self._changes.accumulation
        if self._loop == "transformers":
            return f"TrainingArguments(..., per_device_train_batch_size={size}, gradient_accumulation_steps={count})"
        loader = f"DataLoader(..., batch_size={size})  # for training"
        if self._loop == "lightning" and not self._script.steps_itself:
            return f"{loader}\nTrainer(..., accumulate_grad_batches={count})"
        return f"{loader}\n# Divide the loss by {count}, and update only once in {count} batches."

    def chunked_loss(self) -> str:
        source = resources.files("lightning_memviz.plan").joinpath("worker/changes/chunked_loss.py").read_text()
        call = f"chunk_the_loss({self._layer(self._changes.language_model or '')})"
        return f"{self._once_built()}\n{source.partition(chr(10))[2].strip()}\n\n\n{call}"

    def checkpointing(self) -> str:
        changes, function = self._changes, "checkpoint_sequential" if self._changes.sequence else "checkpoint"
        lines = [self._once_built(), "from functools import partial", f"from torch.utils.checkpoint import {function}"]
        if changes.language_model is not None:
            lines.append(f"{self._layer(changes.language_model)}.config.use_cache = False")
        if changes.sequence:
            layer, count = self._layer(changes.sequence[0]), changes.sequence[1]
            return "\n".join([*lines, f"{layer}.forward = partial({function}, {layer}, {count}, use_reentrant=False)"])
        wrapping = "    block.forward = partial(checkpoint, block.forward, use_reentrant=False)"
        return "\n".join([*lines, f"for block in {self._blocks(changes.checkpointed)}:", wrapping])

    def sharding(self) -> str:
        if self._loop == "transformers":
            return 'TrainingArguments(..., fsdp="full_shard auto_wrap")'
        classes = [name.rpartition(".") for name in self._changes.units]
        lines = [f"from {module} import {name}" for module, _, name in classes if module != "__main__"]
        units = f"{{{', '.join(name for *_, name in classes)}}}"
        if self._owner:
            lines.append(self._strategy("FSDPStrategy", f"auto_wrap_policy={units}"))
            return "\n".join([*lines, *[_CLIPPING] * self._script.clips_by_norm])
        lines += ["from torch.distributed.fsdp import FullyShardedDataParallel as FSDP"]
        lines += ["from torch.distributed.fsdp.wrap import ModuleWrapPolicy", "# In place of DDP, or of your FSDP:"]
        model = self._script.variable or "model"
        return "\n".join(
            [*lines, f"{model} = FSDP({model}, auto_wrap_policy=ModuleWrapPolicy({units}), use_orig_params=True)"]
        )

    def lower_precision(self) -> str:
        precision = self._changes.precision
        if self._loop != "transformers":
            return f'{self._owner}(..., precision="{precision}")'
        flags = "fp16=True" if precision == "16-mixed" else "bf16=True, fp16=False"
        cast = f"\n{self._layer('')}.to(torch.bfloat16)  # before the Trainer gets it" * precision.endswith("true")
        return f"TrainingArguments(..., {flags}){cast}"

    def more_gpus(self) -> str:
        gpus = self._changes.gpus
        devices, nodes = min(gpus, GPUS_A_NODE), max(gpus // GPUS_A_NODE, 1)
        if self._loop in ("lightning", "fabric"):
            return f"{self._owner}(..., devices={devices}, num_nodes={nodes})"
        return f"# Start it with: torchrun --nnodes {nodes} --nproc-per-node {devices}"

    def _strategy(self, name: str, argument: str) -> str:
        return f"from {self._script.package}.strategies import {name}\n{self._owner}(..., strategy={name}({argument}))"

    def _once_built(self) -> str:
        where = (
            "In the LightningModule, once its layers are built"
            if self._loop == "lightning"
            else "Once the model is built"
        )
        return f"# {where}, and before any wrapping:"

    def _layer(self, name: str) -> str:
        variable, path = self._script.variable, name
        if not variable:
            variable, _, path = name.partition(".")
        if all(part.isidentifier() for part in path.split(".")) or not path:
            return f"{variable}.{path}".rstrip(".")
        return f"{variable}.get_submodule({path!r})"

    def _blocks(self, names: list[str]) -> str:
        """A slice where they are the first of their list."""
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(name.rpartition(".")[0], []).append(name)
        parts = []
        for parent, members in groups.items():
            if {name.rpartition(".")[2] for name in members} == set(map(str, range(len(members)))):
                parts.append(f"*list({self._layer(parent)}.children())[:{len(members)}]")
            else:
                parts += map(self._layer, members)
        return parts[0][1:] if len(parts) == 1 and parts[0][0] == "*" else f"[{', '.join(parts)}]"
