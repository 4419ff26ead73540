"""These are the sentences of the findings that would lower the peak."""

from collections.abc import Iterator
from pathlib import PurePath

from lightning_memviz.findings.activations_dominate import Checkpointing, LargeActivations
from lightning_memviz.findings.attention_matrices import AttentionMatrices
from lightning_memviz.findings.budget import LargerChange
from lightning_memviz.findings.ddp_bucket_copy import BucketCopy
from lightning_memviz.findings.fragmentation import Fragmentation
from lightning_memviz.findings.fsdp_single_unit import SingleUnit
from lightning_memviz.findings.large_logits import LargeLogits
from lightning_memviz.findings.large_share import LargeShare
from lightning_memviz.findings.not_needed import KeptTensor, NeedlessGraph
from lightning_memviz.findings.optimizer_temporaries import UnfusedOptimizers
from lightning_memviz.findings.oversized_buckets import OversizedBuckets
from lightning_memviz.findings.rank_imbalance import RankImbalance
from lightning_memviz.findings.repeated_casts import RepeatedCasts
from lightning_memviz.findings.repeated_copies import RepeatedCopies
from lightning_memviz.findings.stale_gradients import StaleGradients
from lightning_memviz.findings.unused_gradients import UntrainedLayers
from lightning_memviz.findings.what_if import Advice
from lightning_memviz.findings.whole_gradients import WholeGradients
from lightning_memviz.findings.wrong_device import WrongDevice
from lightning_memviz.model.blocks import Description
from lightning_memviz.model.capture import DenseEmbedding, KeptView, Waiting
from lightning_memviz.model.labels import STEP_RESULT, TRAIN, UNKNOWN_HOLDER
from lightning_memviz.model.names import joined
from lightning_memviz.model.position import Position
from lightning_memviz.model.units import format_names, format_share, format_size, layer_label

_EVENING_OUT = {
    **dict.fromkeys(
        ("activations", "temporaries", "inputs"),
        "Give the ranks batches of like size, for example by grouping samples by length.",
    ),
    "retained": "Look for tensors that only this rank keeps, such as gathered results.",
    "optimizer": "Its share of the optimizer state is larger: split the largest parameters, or use FSDP.",
}
_FOR_A_LARGE_SHARE = {
    "temporaries": "Check that line for a broadcast or a copy that it could do without, or run it in chunks.",
    "activations": "Check that line for a broadcast or a copy that it could do without, or checkpoint it in chunks.",
    "buffers": "Make only the part that a batch needs, when it needs it.",
    "retained": "Delete it if the run does not need it. On a GPU, keep it on the CPU and move only what a batch needs.",
    "inputs": "Send the batch in a smaller type, or leave out what the step does not read.",
}


def sentences(details: object) -> list[str]:
    match details:
        case Advice(remedy, saved):
            return [*cause_and_advice(remedy), f"That would save {_of_the_peak(saved.size, saved.peak)}."]
        case Fragmentation(reserved, needed, gap, _, streams) if streams:
            return [
                f"torch reserved up to {format_size(reserved)}, for a peak of {format_size(needed)}.",
                f"The job has used {streams} CUDA streams, and torch keeps the freed blocks of each stream apart.",
                "Make each stream once and use it again, in place of a new one for each epoch or batch.",
            ]
        case LargeShare():
            return list(_large_share(details))
        case Waiting():
            return [
                f"Batches that wait for their turn take {waiting_on_the_host(details)}, beside the peak.",
                "Lower the DataLoader's prefetch_factor or num_workers.",
            ]
        case WrongDevice(rank, own, other, size):
            return [
                f"Rank {rank} trains on {own}, but holds {format_size(size)} and a CUDA context on {other}, which is "
                "another rank's GPU.",
                'Pass map_location="cpu" to torch.load, and use no .cuda() before the rank has chosen its device.',
            ]
        case Fragmentation(reserved, needed, gap):
            return [
                f"torch reserved up to {format_size(reserved)}, "
                f"but the highest measured peak is {format_size(needed)}.",
                f"{format_size(gap)} ({format_share(gap, reserved)}) are free blocks that did not fit later requests.",
                against_fragmentation(expandable_segments=details.expandable_segments),
            ]
        case SingleUnit(gathered, saving):
            return list(_single_unit(gathered, saving))
        case RankImbalance():
            return list(_rank_imbalance(details))
    raise TypeError(f"no sentences for {details!r}")


def cause_and_advice(remedy: object) -> tuple[str, str]:
    match remedy:
        case StaleGradients():
            return (
                "The previous step's gradients stay alive through the next forward.",
                "Call optimizer.zero_grad() right after the update: in a LightningModule, override optimizer_step "
                "and do it after super().optimizer_step(...).",
            )
        case UnfusedOptimizers(classes, have_foreach, can_fuse):
            setting = "fused=True" if can_fuse else "foreach=False"
            advice = f"Pass {setting} to {' and '.join(classes)}"
            if have_foreach:
                advice += ", in place of foreach=True"
            return "The peak falls in the optimizer's update, on top of its scratch tensors.", f"{advice}."
        case UntrainedLayers(layers):
            return (
                f"Gradients are computed for {format_names(layers)}, but no optimizer uses them.",
                "Freeze those weights with requires_grad_(False).",
            )
        case NeedlessGraph(layer, size, source, stage, is_all_of_it):
            return _needless_graph(layer, size, source, stage), _against_a_needless_graph(layer, is_all_of_it)
        case KeptTensor(holder, size, largest, is_attribute):
            return _kept_tensor(holder, size, largest), _against_a_kept_tensor(holder, is_attribute)
        case DenseEmbedding(layer, rows, looked_up):
            return (
                f"A batch looks up {looked_up:,} of the {rows:,} rows of {layer}, but its gradient has them all.",
                "Pass sparse=True to that embedding, and give it to torch.optim.SparseAdam or SGD.",
            )
        case RepeatedCopies(largest, size):
            return (
                f"Copies that repeat has made take {format_size(size)}, most of all{_at(largest.source)}.",
                "Where it repeats a dimension of size 1, use expand or broadcasting, which copy nothing.",
            )
        case RepeatedCasts(weight, copies, other_weights):
            others = ""
            if other_weights:
                others = f", and as many of {other_weights} other weights"
            return (
                f"Backward keeps {copies} cast copies of {weight}, one for each call{others}.",
                "Cast it once: run all the calls in one torch.autocast block with cache_enabled=True. "
                "That cache skips frozen weights, so cast those yourself.",
            )
        case KeptView(layer, tensor, viewed, storage):
            return (
                f"{joined(layer, tensor)} needs {format_size(viewed)}, but as a view it keeps "
                f"{format_size(storage)} alive.",
                "Call .clone() on it before you store it.",
            )
        case AttentionMatrices(shape, source, is_fallback):
            return (
                f"Attention keeps its {shape} matrices{_at(source)}, which grow with the square of the length.",
                _against_attention_matrices(is_fallback),
            )
        case LargeLogits(shape, source, size, chunks):
            return (
                f"The logits, {shape}, and their copies in the loss{_at(source)} take up to {format_size(size)}.",
                f"Compute the output layer and the loss in {chunks} chunks of rows, each through "
                "torch.utils.checkpoint, or use a fused linear cross-entropy.",
            )
        case LargeActivations(size, peak, checkpointing, None):
            return f"Activations take {_of_the_peak(size, peak)}.", _checkpoint(checkpointing)
        case LargeActivations(size, peak, _, idle_in):
            return (
                f"Activations take {_of_the_peak(size, peak)}. "
                f"Checkpointing is switched on in {idle_in}, but that is in eval mode, where it is skipped.",
                "Call .train() on the model before fit: from_pretrained returns it in eval mode.",
            )
        case BucketCopy():
            return (
                "DDP keeps a second copy of the gradients in its buckets.",
                "Pass gradient_as_bucket_view=True to DDPStrategy.",
            )
        case WholeGradients(size):
            return (
                f"While batches accumulate under no_sync, every rank keeps the whole gradients, {format_size(size)}.",
                "Have FSDP reduce them after each batch: under Lightning, set "
                "trainer.strategy.block_backward_sync = contextlib.nullcontext, and elsewhere leave out no_sync.",
            )
        case OversizedBuckets(bucket, trained):
            return (
                f"Each of DeepSpeed's buckets has room for {bucket:,} gradients, but the model has only {trained:,}.",
                f"Set reduce_bucket_size={trained} or less, in DeepSpeedStrategy or in its config.",
            )
    raise TypeError(f"no advice for {remedy!r}")


def waiting_on_the_host(waiting: Waiting) -> str:
    parts = []
    if waiting.queued_bytes:
        parts.append(f"{format_size(waiting.queued_bytes)} of shared memory in the DataLoader's queues")
    if waiting.pinned_bytes:
        parts.append(f"{format_size(waiting.pinned_bytes)} of pinned memory")
    return " and ".join(parts)


def larger_change(change: LargerChange) -> str:
    accumulate = ""
    if change.accumulated:
        accumulate = f", and accumulate {change.accumulated} of them"
    return {
        "smaller batch": f"Use a batch of {change.number}{accumulate}.",
        "bfloat16": 'Keep all in bfloat16, with precision="bf16-true". That can cost accuracy.',
        "sharding": f"Shard the model over {change.number:,} GPUs with FSDP.",
        "8-bit state": "Use an optimizer with 8-bit state.",
        "adapters": "Freeze the model, and train adapters such as LoRA.",
    }[change.kind]


def against_fragmentation(*, expandable_segments: bool) -> str:
    if expandable_segments:
        return "Expandable segments are on already: use fewer different shapes, for example by padding lengths."
    return "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."


def _needless_graph(layer: str, size: int, source: str, stage: str) -> str:
    keeps = f"{layer or 'The code'} keeps {format_size(size)} in an autograd graph{_at(source)}"
    if stage == TRAIN:
        return f"{keeps}, but no gradient passes through it to a trained weight."
    return f"{keeps}, but {stage} has no backward."


def _against_a_needless_graph(layer: str, is_all_of_it: bool) -> str:
    if is_all_of_it and layer:
        return f"Run {layer} under torch.no_grad(). A frozen layer needs no input that requires gradients."
    return "Make the calls whose result is not trained on under torch.no_grad()."


def _kept_tensor(holder: str, size: int, largest: Description) -> str:
    who = {STEP_RESULT: "The result of the step", UNKNOWN_HOLDER: "A variable"}.get(holder, holder)
    layout = f"{largest.dtype} {largest.shape}".strip()
    line = PurePath(largest.source).name
    what = format_size(size)
    if known := ", ".join(filter(None, [layout, line])):
        what += f" ({known})"
    return f"{who} keeps {what}, which backward does not need."


def _against_a_kept_tensor(holder: str, is_attribute: bool) -> str:
    if holder == STEP_RESULT:
        return "Return only the loss from the step."
    if is_attribute:
        return "If nothing reads it later, do not store it. Or store less, or move it to the CPU."
    return "Delete it before backward, or keep only the part that you need."


def _against_attention_matrices(is_fallback: bool) -> str:
    if is_fallback:
        return (
            "scaled_dot_product_attention fell back to its slow path. A fused kernel needs 4 dimensions and a "
            "mask that needs no gradient, and on the CPU no dropout."
        )
    return (
        "Use torch.nn.functional.scaled_dot_product_attention. In transformers that is "
        'attn_implementation="sdpa", and in MultiheadAttention need_weights=False. '
        "On the CPU, dropout must be 0 for that."
    )


def _single_unit(gathered: int, saving: int) -> Iterator[str]:
    size = format_size(gathered)
    yield f"FSDP wraps the model as one unit, so each rank gathers all {size} of its parameters at once."
    yield "Wrap each block: give FSDPStrategy an auto_wrap_policy, or call fully_shard on each."
    if saving:
        yield f"With two blocks gathered at a time, that would save about {format_size(saving)} of the peak."


def _checkpoint(way: Checkpointing) -> str:
    count = len(way.segments)
    if way.how == "sequential":
        return f"Run {way.parent or 'the model'} through checkpoint_sequential with {count + 1} segments."
    if way.how == "each named":
        which = ", ".join(name for (name,) in way.segments)
    elif way.parent:
        which = f"{way.location} ({count} of them)"
    else:
        which = f"the model's {count} blocks"
    return f"Run each of {which} through torch.utils.checkpoint."


def _large_share(share: LargeShare) -> Iterator[str]:
    subject = share.name
    if share.category in ("activations", "temporaries"):  # then the name is a source line
        subject = f"What is made{_at(share.name)}"
    takes = f"{subject} takes {_of_the_peak(share.size, share.peak)}"
    tensors = "; ".join(f"{each.number} x {each.dtype} {each.shape}".strip() for each in share.tensors if each.shape)
    if tensors:
        takes += f": {tensors}"
    yield f"{takes}."
    if share.wide_type:
        yield f"Much of it is {share.wide_type}, at 8 bytes a number: make it in a smaller type from the start."
    if share.category == "buffers" and share.tensors and share.tensors[0].number > 1:
        yield "If those are equal, let the layers share one."
    if any(each.what == "repeat" for each in share.tensors):
        yield "If repeat copies a dimension of size 1 there, expand or broadcasting may do without the copy."
    yield _FOR_A_LARGE_SHARE[share.category]


def _rank_imbalance(found: RankImbalance) -> Iterator[str]:
    worst = found.worst
    median = found.median
    yield (
        f"Rank {worst.rank} peaks at {format_size(worst.held)} and the median rank at {format_size(median.held)}; "
        f"the largest difference is in {found.category}, most of all in {layer_label(found.layer)} "
        f"({format_size(found.layers_excess, signed=True)})."
    )
    ours = _kind_of_batch(worst.trace.position)
    theirs = _kind_of_batch(median.trace.position)
    if ours != theirs and worst.trace.position.shapes:
        yield f"Its peak is in a {ours}, and the other's in a {theirs}."
    yield _EVENING_OUT.get(found.category, "Compare the two in the report.")
    yield f"Evening it out would save up to {_of_the_peak(worst.held - median.held, worst.held)}."


def _kind_of_batch(position: Position) -> str:
    return f"{position.stage} batch {position.shapes_text}"


def _of_the_peak(size: int, peak: int) -> str:
    return f"{format_size(size)}, {format_share(size, peak)} of the peak"


def _at(source: str) -> str:
    if not source:
        return ""
    return f" at {PurePath(source).name}"
