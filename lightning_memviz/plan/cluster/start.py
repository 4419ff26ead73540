"""This file is run by its path, with the name of a program and that program's arguments."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))
    from lightning_memviz.plan.cluster import programs

    programs.run(sys.argv[1], sys.argv[2:])
