"""Gathers a sharded model as saving a checkpoint would. Nothing is written."""

from typing import TYPE_CHECKING, Any

from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_memviz.model.notes import NoteKind

if TYPE_CHECKING:
    from lightning_memviz.plan.worker.planned_run import PlannedRun


def gather(trainer: Any, run: "PlannedRun") -> None:
    """Other strategies, and sharded checkpoints, take no more of the device."""
    savers = [callback for callback in trainer.checkpoint_callbacks if _saves(callback)]
    settings = vars(trainer.strategy)
    is_full = settings.get("_state_dict_type") == "full" or settings.get("_save_distributed_checkpoint") is False
    if not savers or not is_full:
        return
    try:
        trainer.strategy.lightning_module_state_dict()
        if not all(getattr(saver, "save_weights_only", False) for saver in savers):
            _gather_optimizers(trainer)
    except Exception:
        if run.emulation.has_run_out:
            raise
        run.note(NoteKind.SKIPPED_CHECKPOINT)  # it needs what only the other ranks know


def _gather_optimizers(trainer: Any) -> None:
    strategy = trainer.strategy
    for optimizer in trainer.optimizers:
        if isinstance(strategy.model, FullyShardedDataParallel):
            _gather_like_fsdp1(strategy.model)
        else:
            strategy.optimizer_state(optimizer)


def _gather_like_fsdp1(model: Any) -> None:
    """FSDP's own code needs the other ranks' names of parameters. It gathers one state of one unit at a time."""
    for unit in FullyShardedDataParallel.fsdp_modules(model):
        for shard in unit.params:
            if shard.requires_grad:
                gathered, own_part = shard.new_empty(shard.numel() * unit.world_size), shard.new_empty(shard.shape)
                del own_part, gathered


def _saves(callback: Any) -> bool:
    return bool(getattr(callback, "save_top_k", 1) or getattr(callback, "save_last", False))
