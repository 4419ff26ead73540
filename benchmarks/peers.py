"""Other tools as callbacks, each doing for a batch what gives its answer."""

import warnings

import torch
from lightning.pytorch import Callback


class MemTrackerPeer(Callback):
    def __init__(self):
        self.peaks = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        from torch.distributed._tools.mem_tracker import MemTracker

        self.tracker = MemTracker()
        tensors = [each for each in torch.utils._pytree.tree_leaves(batch) if isinstance(each, torch.Tensor)]
        self.tracker.track_external(module, *trainer.optimizers, *tensors)
        self.tracker.__enter__()

    def on_train_batch_end(self, trainer, module, *args):
        self.tracker.__exit__(None, None, None)
        self.peaks.append(self.tracker.get_tracker_snapshot("peak")[module.device]["Total"])
        self.tracker = None

    def on_exception(self, *args):
        if getattr(self, "tracker", None):
            self.tracker.__exit__(None, None, None)


class ProfilerPeer(Callback):
    """torch.profiler with the options that its memory timeline needs, and that timeline."""

    def __init__(self):
        self.peaks = []

    def on_train_batch_start(self, *args):
        self.profiler = torch.profiler.profile(profile_memory=True, record_shapes=True, with_stack=True)
        self.profiler.__enter__()

    def on_train_batch_end(self, trainer, module, *args):
        from torch.profiler._memory_profiler import MemoryProfileTimeline

        self.profiler.__exit__(None, None, None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _, sizes = MemoryProfileTimeline(self.profiler._memory_profile())._coalesce_timeline(str(module.device))
        self.peaks.append(max(map(sum, sizes)))
        self.profiler = None


class SnapshotPeer(Callback):
    """torch's snapshot recorder, with its default stacks."""

    def on_train_batch_start(self, *args):
        torch.cuda.memory._record_memory_history()

    def on_train_batch_end(self, *args):
        torch.cuda.memory._snapshot()
        torch.cuda.memory._record_memory_history(None)
