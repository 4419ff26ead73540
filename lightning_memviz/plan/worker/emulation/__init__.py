"""Makes torch work on the stand-in, as rank 0 of a job whose other ranks do not exist."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from lightning_memviz.frames import is_installed
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.notes import Note, NoteKind
from lightning_memviz.plan.protocol import Request, Result
from lightning_memviz.plan.worker.emulation import device, ranks
from lightning_memviz.plan.worker.emulation.communicators import Communicators
from lightning_memviz.plan.worker.emulation.cudnn import Cudnn
from lightning_memviz.plan.worker.torch_private import collectives, dispatcher, settings
from lightning_memviz.plan.worker.values.kernels import Kernels
from lightning_memviz.plan.worker.values.shadows import Trust


class Emulation:
    """Making one puts it in place for the life of the process."""

    def __init__(self, request: Request, result: Result, on_endless_loop: Callable[[str], None]) -> None:
        device.claim()
        settings.count_devices_without_nvml()
        settings.initialize_without_values()
        ranks.set_torchruns_variables(request.gpus)
        collectives.connect_to_nobody(lambda size: setattr(result, "world_size", size))

        gpu = request.machine.gpu
        has_kernels = device.choose_kernels(torch.cuda.get_arch_list(), gpu.card.capability)
        if not has_kernels:
            result.notes.append(Note(NoteKind.LACKS_KERNELS, gpu.name))
        self._cudnn = Cudnn(has_kernels=has_kernels)
        self.kernels = Kernels(self._cudnn)
        self.kernels.on_collective = Communicators(request, result).note
        self.kernels.on_endless_loop = on_endless_loop
        self._failures_before = 0

    @property
    def has_run_out(self) -> bool:
        return self._failures() > self._failures_before

    @property
    def unsupported_library(self) -> str | None:
        return device.unsupported_library()

    def forget_caught_failures(self) -> None:
        """The work is about to start. An out-of-memory error that the script has caught by now was its own probing."""
        self._failures_before = self._failures()

    def batch_starts(self) -> None:
        self.kernels.guesses.clear()

    def reads_true_values(self) -> bool:
        """Tells whether the user's own code has read values of its batch back, as when it trims the padding."""
        return any(trust is Trust.REAL and not is_installed(line) for line, trust in self.kernels.reads.items())

    def without_large_copies_on_the_host(self) -> contextlib.AbstractContextManager[None]:
        return dispatcher.without_large_copies_on_the_host()

    def describe(self, result: Result, capture: Capture | None) -> None:
        result.most_reserved = device.most_reserved()
        if not capture:
            return
        result.has_allocator_settings = capture.setup.expandable_segments or settings.counter("max_split_size") > 0
        if self._cudnn.caught:
            result.notes.append(Note(NoteKind.SMALLER_WORKSPACES))
        elif settings.counter("num_alloc_retries"):
            result.notes.append(Note(NoteKind.EMPTIES_THE_CACHE))
        result.notes += self._cudnn.notes(self.kernels.operators)
        result.notes += self._reads()

    def _failures(self) -> int:
        return settings.counter("num_ooms") - self._cudnn.caught

    def _reads(self) -> Iterator[Note]:
        """Gives the least trusted first."""
        for line, trust in sorted(self.kernels.reads.items(), key=lambda read: read[1]):
            got = {Trust.GUESSED: "guess", Trust.ROUTED: "uneven choice", Trust.REAL: "true value"}[trust]
            if trust is Trust.GUESSED and line in self.kernels.sized:
                got = "largest size"
            yield Note(NoteKind.VALUE_READ, got, line=line)
