"""Decides when a plan has taken enough steps."""

from collections.abc import Callable, Iterable

from lightning_memviz import debug


class Stopping:
    """Args:
    has_more_to_train: Tells whether some of the largest batches are still to come.
    on_giving_up: Is called if an optimizer is waited for in vain.
    """

    STEPS = 3  # the optimizer has its state after the first, and DDP rebuilds its buckets in the second
    MAX_STEPS = 24  # a GAN's generator often steps once in five, and must step twice
    UPDATES = 2  # of each optimizer: the first makes its state, and the second runs beside that
    EVALUATION_BATCHES = 2  # the second runs beside what the first has left
    ACCUMULATED_BATCHES = 3  # a first, a middle and a last one: more of them need no more memory

    def __init__(self, has_more_to_train: Callable[[], bool], on_giving_up: Callable[[], None]) -> None:
        self._has_more_to_train, self._on_giving_up = has_more_to_train, on_giving_up

    def is_enough(self, steps: int, updates: Iterable[int], least: int = STEPS) -> bool:
        """``updates`` has the count of each optimizer, if there are several."""
        awaits_an_optimizer = any(count < self.UPDATES for count in updates)
        if awaits_an_optimizer and steps == self.MAX_STEPS:
            self._on_giving_up()
        if awaits_an_optimizer or self._has_more_to_train():
            debug.log("plan", f"after step {steps}, an optimizer or one of the largest batches is still to come")
            least = self.MAX_STEPS
        return steps >= least
