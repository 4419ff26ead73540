"""These classes name a place in the run, with the shapes of its batch."""

from dataclasses import dataclass
from typing import NamedTuple


class Shape(NamedTuple):
    """A shape is that of one tensor of a batch, or the length of a list in it."""

    name: str | None  # its key in a dict or a dataclass
    sizes: tuple[int, ...]
    items: str = ""  # what a list or a nested tensor holds: "strings", "items" or "elements"


def format_shapes(shapes: tuple[Shape, ...]) -> str:
    """Returns a text such as ``input_ids: [8, 512], 8 strings``."""
    texts = []
    for name, sizes, items in shapes:
        text = str(list(sizes))
        if items:
            text = f"{text.strip('[]')} {items}"
        if name is not None:
            text = f"{name}: {text}"
        texts.append(text)
    return ", ".join(texts)


@dataclass
class Position:
    """A position says which batch of the run is meant."""

    stage: str
    step: int
    epoch: int | None = None
    global_step: int | None = None
    batch_idx: int | None = None
    batch_size: int | None = None
    shapes: tuple[Shape, ...] = ()

    @property
    def shapes_text(self) -> str:
        return format_shapes(self.shapes)
