"""This is the server: it imports torch, and then each of its forks runs a script once."""

import gc
import sys
from importlib import import_module

from lightning_memviz.plan.worker import server


def main(answers: int) -> None:
    import_module("lightning_memviz.startup")  # as each Python of a plan has done by now, unless its site is broken
    gc.disable()  # collections would take a sixth of the time of the imports
    from lightning_memviz.plan.worker import script

    for name in ("lightning_memviz.plan.worker.planned_loop", "lightning_memviz.plan.worker.emulation"):
        import_module(name)
    arguments = server.fork_for_each_run(answers)
    gc.enable()
    script.run(arguments)


if __name__ == "__main__":
    del sys.path[0]  # the working folder, which `-m` put there
    main(int(sys.argv[1]))
