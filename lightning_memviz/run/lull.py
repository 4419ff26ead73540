"""Training batches in which nothing is due."""

from typing import Any

from lightning_memviz.capture.batch import Shapes, glance


class Lull:
    """Notes such batches, for the recorder to count later and all at once.

    After a training step our code is cold in the processor's caches, so each call costs microseconds. This is the
    shortest way through a batch.
    """

    __slots__ = ("left", "marks", "most_elements", "running")

    def __init__(self, batches: int = 0, most_elements: float = 0) -> None:
        self.left = batches
        self.most_elements = most_elements
        self.running: tuple[int, Shapes] | None = None  # the batch's index and shapes
        self.marks: list[int] = []  # the subject's update mark after each batch

    def takes(self, batch: Any, batch_idx: int) -> bool:
        """False for a batch that the recorder must be told of."""
        if not self.left:
            return False
        try:
            shapes, elements = glance(batch)
        except Exception:  # the recorder will meet it again, under its guard
            return False
        if elements > self.most_elements:
            return False
        self.running = batch_idx, shapes
        return True

    def end_batch(self, mark: int) -> None:
        self.running = None
        self.left -= 1
        self.marks.append(mark)
