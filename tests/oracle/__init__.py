"""Ground truth for CPU memory, counted below torch by malloc_oracle.c. It shares nothing with the package."""

import ctypes
import gc
import platform
import shutil
import subprocess
from pathlib import Path

from lightning.pytorch import Callback

SUPPORTED = platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc" and bool(shutil.which("gcc"))


def environment(folder):
    library = Path(folder, "malloc_oracle.so")
    source = Path(__file__).with_name("malloc_oracle.c")
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl", "-lpthread"], check=True)
    return {"LD_PRELOAD": str(library)}


def _read(name):
    function = getattr(ctypes.CDLL(None), f"oracle_{name}")
    function.restype = ctypes.c_longlong
    return function()


class Oracle(Callback):
    """Each batch's peak, above what the process held when this was made. Make it before the model."""

    def __init__(self):
        gc.collect()
        self.before = _read("live")
        self.peaks = {}

    def begin(self, *args, **kwargs):
        _read("reset")

    def peak(self):
        return _read("peak") - self.before

    def teardown(self, *args, **kwargs):
        # Lightning's `log` methods would keep this model alive into the next one's baseline.
        del self.log, self.log_dict

    def _end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        self.peaks[key(trainer.state.stage.value, trainer.current_epoch, len(self._of(trainer)))] = self.peak()

    def _of(self, trainer):
        return [each for each in self.peaks if each.startswith(key(trainer.state.stage.value, trainer.current_epoch))]

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = begin
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end


def key(stage, epoch, batch_idx=""):
    return f"{stage}/{epoch}/{batch_idx}"
