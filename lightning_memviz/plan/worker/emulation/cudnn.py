"""Convolutions run on torch's own cuDNN path. If a workspace does not fit, torch tries the next engine."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning_memviz.model.notes import Note, NoteKind
from lightning_memviz.plan.worker.emulation import device
from lightning_memviz.plan.worker.torch_private import settings

CONVOLUTIONS = (
    *(f"cudnn_convolution{kind}" for kind in ("", "_transpose", "_relu", "_add_relu")),
    "convolution_backward",
)
_INSTEAD = ("slow_conv", "_slow_conv", "_thnn_fused_lstm", "_thnn_fused_gru")


class Cudnn:
    """Making one sets torch up.

    Attributes:
        caught: The failed allocations after which torch went on with another engine.
        largest_workspace: The most that one convolution has allocated and freed again.
    """

    def __init__(self, *, has_kernels: bool) -> None:
        self.caught = self.largest_workspace = 0
        self._is_on = has_kernels and device.has_cudnn()
        if not self._is_on:
            settings.keep_cudnn_off()
        self._benchmark_was_asked = settings.keep_cudnn_from_benchmarking()

    def convolve(self, run_kernel: Callable[[], Any]) -> Any:
        before, freed_before = settings.counter("num_ooms"), settings.freed_bytes()
        device.set_fallback(True)
        try:
            result = run_kernel()
        except RuntimeError:
            if settings.counter("num_ooms") == before:
                raise
            result = None
        finally:
            device.set_fallback(False)
        if result is None:  # no engine fits. That ends the run, unless it stretches the capacity.
            result = run_kernel()
        self.caught += settings.counter("num_ooms") - before
        self.largest_workspace = max(self.largest_workspace, settings.freed_bytes() - freed_before)
        return result

    def notes(self, operators: set[str]) -> Iterator[Note]:
        if not self._is_on and any(name.startswith(_INSTEAD) for name in operators):
            yield Note(NoteKind.LACKS_CUDNN)
        if self._benchmark_was_asked() and any(name.startswith("cudnn_convolution") for name in operators):
            yield Note(NoteKind.CUDNN_GAP, "benchmark")
        if "_cudnn_rnn" in operators:
            yield Note(NoteKind.CUDNN_GAP, "recurrent")
        if "cudnn_batch_norm" in operators:
            yield Note(NoteKind.CUDNN_GAP, "batch norm")
