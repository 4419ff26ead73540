"""The changes that are arguments of torch's classes, of a Trainer or of Fabric."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import wrapt
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_memviz.frameworks.lightning import PACKAGES as LIGHTNING_PACKAGES
from lightning_memviz.model.labels import TRAIN, VALIDATE
from lightning_memviz.patching import pass_on, when_imported
from lightning_memviz.plan.protocol import GPUS_A_NODE, Changes, Script
from lightning_memviz.plan.worker.changes.model import full_class_name


def apply(changes: Changes, script: Script) -> None:
    """Before the script starts."""
    if "fused_optimizer" in changes.names:
        for kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad):
            before_init(kind, lambda given: given.update(fused=True, foreach=None))
    if "free_gradients" in changes.names:
        register_optimizer_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
    if "ddp_bucket_views" in changes.names:
        before_init(DistributedDataParallel, lambda given: given.update(gradient_as_bucket_view=True))
    if "reduce_each_batch" in changes.names:
        setattr(FullyShardedDataParallel, "no_sync", lambda self: contextlib.nullcontext())  # noqa: B010
        wrapt.register_post_import_hook(_always_sync, "torch.distributed.fsdp")
    if "sharding" in changes.names:
        _shard(changes)
    for package in (*LIGHTNING_PACKAGES, "lightning.fabric", "lightning_fabric"):
        when_imported(package, functools.partial(_change_lightning, package, changes, script))
    wrapt.register_post_import_hook(lambda module: _change_arguments(module, changes), "transformers.training_args")
    wrapt.register_post_import_hook(
        lambda module: before_init(module.Trainer, lambda given: _change_model(given, changes)), "transformers.trainer"
    )


def _change_arguments(module: Any, changes: Changes) -> None:
    """A subclass has a constructor of its own, but they all end here."""
    finish = module.TrainingArguments.__post_init__

    def post_init(args: Any) -> None:
        args.per_device_train_batch_size = changes.batch_sizes.get(TRAIN, args.per_device_train_batch_size)
        args.per_device_eval_batch_size = changes.batch_sizes.get(VALIDATE, args.per_device_eval_batch_size)
        args.gradient_accumulation_steps = changes.accumulation or args.gradient_accumulation_steps
        if changes.precision:
            args.bf16, args.fp16 = (changes.precision.startswith(kind) for kind in ("bf16", "16"))
        if "sharding" in changes.names:
            args.fsdp = "full_shard auto_wrap"
        finish(args)

    module.TrainingArguments.__post_init__ = post_init


def _change_model(given: dict[str, Any], changes: Changes) -> None:
    if changes.precision == "bf16-true":
        given["model"].to(torch.bfloat16)


def before_init(kind: Any, change: Callable[[dict[str, Any]], object]) -> None:
    """``change`` gets the arguments by name."""
    init = kind.__init__
    signature = inspect.signature(init)

    @functools.wraps(init)
    def call(*args: Any, **kwargs: Any) -> None:
        change((bound := signature.bind(*args, **kwargs)).arguments)
        pass_on(init, *bound.args, **bound.kwargs)

    kind.__init__ = call


def _always_sync(module: Any) -> None:
    if hasattr(module, "FSDPModule"):
        module.FSDPModule.set_requires_gradient_sync = lambda *args, **kwargs: None


def _shard(changes: Changes) -> None:
    """FSDP takes the place of a DDP that the script makes itself, and gets a policy where it has none."""

    def new(kind: type, module: Any, *args: Any, **kwargs: Any) -> Any:
        return FullyShardedDataParallel(module, use_orig_params=True)

    setattr(DistributedDataParallel, "__new__", new)  # noqa: B010
    before_init(FullyShardedDataParallel, lambda given: _give_a_policy(given, changes))


def _give_a_policy(given: dict[str, Any], changes: Changes) -> None:
    """FSDP makes the inner units with this constructor too."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if not given.get("auto_wrap_policy") and "torch.distributed.fsdp.wrap" not in callers:
        given["auto_wrap_policy"] = CustomPolicy(lambda module: full_class_name(module) in changes.units)


def _clip_through_fsdp(module: Any, optimizer: Any, gradient_clip_val: Any, gradient_clip_algorithm: Any) -> None:
    if gradient_clip_algorithm == "value" or not gradient_clip_val:
        module.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
    else:
        module.trainer.model.clip_grad_norm_(gradient_clip_val)


def _change_lightning(package: str, changes: Changes, script: Script) -> None:
    is_fabric = "fabric" in package

    def change(given: dict[str, Any]) -> None:
        script.package = package
        script.is_mixed = str(given.get("precision")).endswith(("16", "mixed"))
        if changes.precision:
            given["precision"] = changes.precision
        if changes.accumulation:
            given["accumulate_grad_batches"] = changes.accumulation
        if changes.gpus:
            given.update(devices=min(changes.gpus, GPUS_A_NODE), num_nodes=max(changes.gpus // GPUS_A_NODE, 1))
        strategy = given.get("strategy")
        if "sharding" in changes.names and "fsdp" not in f"{strategy}{type(strategy).__name__}".lower():
            given["strategy"] = import_module(f"{package}.strategies").FSDPStrategy()

    before_init(getattr(import_module(package), "Fabric" if is_fabric else "Trainer"), change)
    if "sharding" in changes.names and not is_fabric:
        import_module(package).LightningModule.configure_gradient_clipping = _clip_through_fsdp
    for name in () if is_fabric else ("fit_loop", "evaluation_loop"):
        _resize_loaders(import_module(f"{package}.loops.{name}"), changes, script)


def _resize_loaders(loop: Any, changes: Changes, script: Script) -> None:
    process = vars(loop)["_process_dataloader"]

    def call(trainer: Any, function: Any, stage: Any, loader: Any) -> Any:
        loader = process(trainer, function, stage, loader)
        sampler: Any = getattr(loader, "batch_sampler", None)
        size = sampler.batch_size if type(sampler) is torch.utils.data.BatchSampler else 0
        script.batch_sizes[stage.value] = size * (script.batch_sizes.get(stage.value, size) == size)  # one for all
        if size:
            loader.batch_sampler.batch_size = vars(loader)["batch_size"] = changes.batch_sizes.get(stage.value, size)
        return loader

    vars(loop)["_process_dataloader"] = call
