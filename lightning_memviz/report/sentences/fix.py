"""These sentences say what `plan --fix` found."""

from collections.abc import Iterator

from lightning_memviz.model.plan import Edit, Fix
from lightning_memviz.model.units import format_size, printable

_TITLES = {
    "fused_optimizer": "Fuse the optimizer",
    "free_gradients": "Free the gradients right after the update",
    "ddp_bucket_views": "Make the gradients views of DDP's buckets",
    "expandable_segments": "Use expandable segments",
    "reduce_each_batch": "Have FSDP reduce after each accumulated batch",
    "smaller_evaluation_batch": "Evaluate in batches of {}",
    "smaller_batch": "Train in batches of {}, and accumulate more of them",
    "chunked_loss": "Compute the loss in chunks",
    "checkpointing": "Checkpoint {} of the blocks",
    "sharding": "Shard each block with FSDP",
    "lower_precision": "Lower the precision",
    "more_gpus": "Use {} GPUs",
}
_EFFECTS = {
    "smaller_batch": "The global batch is the same, but batch norm sees fewer samples, so the results change.",
    "lower_precision": "This changes the results.",
    "more_gpus": "This changes the bill, and the results too, since the global batch grows.",
}
_CAUTIONS = {
    "smaller_batch": "The gradients are the same if the loss is a mean over samples, and not over tokens or pairs.",
    "chunked_loss": "While gradients are on, the output then has hidden states in place of logits.",
}
ONLY_YOU = (
    "What is left is yours to decide: adapters such as LoRA, a 4-bit base model, an optimizer with less state, "
    "offloading to the CPU, shorter or smaller samples, or a larger card."
)


def title(edit: Edit) -> str:
    return _TITLES.get(edit.name, "A change").format(edit.number)


def remark(edit: Edit) -> str:
    if edit.failure:
        return f"Its plan ended in: {edit.failure}"
    if edit.changes_results:
        return _EFFECTS.get(edit.name, "")
    return _CAUTIONS.get(edit.name, "")


def headline(fix: Fix) -> str:
    these = f"these {len(fix.changes)} changes"
    if len(fix.changes) == 1:
        these = "this change"
    room = format_size(fix.reserved_bytes + fix.spare_bytes)
    peak = f"Its peak is then {format_size(fix.peak_bytes)}, and the card has {room} for tensors."
    if fix.fits:
        return f"Fix: with {these} the job fits. {peak}"
    if not fix.changes:
        return "No fix: none of the changes that can be planned helps."
    return f"No fix was found. The closest is {these}, and it is still {format_size(-fix.spare_bytes)} short. {peak}"


UNPLANNED = "These were not planned. They cannot be applied from outside this script, or it failed with them:"


def lines(fix: Fix) -> Iterator[str]:
    yield headline(fix)
    yield from _listed(fix.changes)
    if fix.unplanned:
        yield from ("", UNPLANNED, *_listed(fix.unplanned))
    if not fix.fits:
        yield from ("", ONLY_YOU)
    if fix.dirpath:
        yield from ("", printable(f"The plan with the changes: {fix.dirpath}"))


def _listed(edits: list[Edit]) -> Iterator[str]:
    """Yields the edits as comments and code, so that all of it can be pasted."""
    for number, edit in enumerate(edits, 1):
        yield from ("", printable(f"# {number}. {title(edit)}. {remark(edit)}".rstrip()))
        yield from map(printable, edit.code.split("\n"))
