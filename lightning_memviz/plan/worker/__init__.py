"""The process that runs the user's script on the stand-in.

`script.py` runs it, `emulation/` makes torch work with no GPU, and `isolation/` keeps its results in. `stopping.py`
says when it has done enough. `planned_run.py` ties these together, and ends the process with what `blame.py` decides.
"""
