"""A forked child writes a file and ends with `sys.exit`."""

import os
import sys
import time
from pathlib import Path

from _parts import mlp, train

train(mlp())
time.sleep(0.2)
if not (child := os.fork()):
    Path("saved.txt").write_text("by the child")
    sys.exit(3)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
