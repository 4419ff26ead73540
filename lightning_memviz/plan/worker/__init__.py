"""What a plan does within each Python process of the user's command.

`attachment.py` joins the process before its first line. `emulation/` makes torch work with no GPU, `values/` answers
for the kernels, and `host/` and `weights/` spare the host's memory and the downloads. `data/` finds the largest
batches. `isolation/` keeps the results in, and `stopping.py` says when the run has done enough. `observing/` and
`flags.py` serve `--fix`. `planned_run.py` ties these together, and ends the process with what `blame.py` decides.
"""
