"""Runs this Python, with its CUDA build of torch, on the stand-in: `python with_standin.py ARGUMENTS...`."""

import os
import subprocess
import sys
import tempfile

from lightning_memviz.plan import standin

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as mailbox:
        env = {"STANDIN_DEVICES": "2", **os.environ, **standin.environment(), "STANDIN_MAILBOX": mailbox}
        sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=env).returncode)
