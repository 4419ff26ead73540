"""This module tells whether a batch is larger than those of its stage that were traced."""

from lightning_memviz.capture.shapes import BatchShapes

FAR_LARGER = 1.25  # such a jump is rare, so it is traced even when the time for extra traces is used up
_MAX_KEPT = 64  # each new shape is compared with all of these
_MAX_REMEMBERED = 1024  # so that our own memory levels off


class TracedShapes:
    """This keeps the traced batches that no other traced batch covers.

    One covers another if no dimension is smaller.
    """

    def __init__(self) -> None:
        self._largest: list[BatchShapes] = []
        self._most_elements = 0
        self._covered: set[object] = set()

    def add(self, shapes: BatchShapes) -> None:
        if self.covers(shapes):
            return
        not_covered = [each for each in self._largest if not each.fits_in(shapes)]
        self._largest = [*not_covered, shapes][-_MAX_KEPT:]
        self._most_elements = max(self._most_elements, shapes.elements)

    def covers(self, shapes: BatchShapes) -> bool:
        key = (shapes.dimensions, shapes.layout, shapes.elements)
        if key in self._covered:  # most batches have shapes that were seen before
            return True
        is_covered = any(map(shapes.fits_in, reversed(self._largest)))
        if is_covered and len(self._covered) < _MAX_REMEMBERED:
            self._covered.add(key)
        return is_covered

    def is_exceeded_by(self, shapes: BatchShapes, factor: float = 1.0) -> bool:
        """Tells whether the batch has more elements than any traced one, or a dimension that is longer than in any."""
        alike = [each.dimensions for each in self._largest if each.layout == shapes.layout]
        longest = map(max, zip(*alike, strict=True))
        is_longer = any(size > factor * most for size, most in zip(shapes.dimensions, longest, strict=False))
        return is_longer or shapes.elements > factor * self._most_elements
