"""Finds the lines that a graph quotes. A cached graph may be older than the file, or may come from a copy of it."""

import linecache
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from lightning_memviz.capture.compiled.graph_text import Quote
from lightning_memviz.model.origins import Line


def locate(quotes: Iterable[Quote], in_use: Collection[str], others: Sequence[str]) -> dict[Quote, Line]:
    """Returns the line of each quote.

    A quote that is not found, or is found in several places, is left out.

    Args:
        in_use: The files that this process has loaded.
        others: Where to look for the lines of any other file.
    """
    by_file: dict[str, set[Quote]] = defaultdict(set)
    for quote in quotes:
        if quote.code:
            by_file[quote.file].add(quote)
    found: dict[Quote, Line] = {}
    for file, quoted in by_file.items():
        candidates = [file]
        if file not in in_use:
            candidates = [*others, file]
        tried = [list(_in_file(each, quoted)) for each in candidates]
        best = max(tried, key=len)
        found.update(best)
    return found


def _in_file(file: str, quotes: set[Quote]) -> Iterator[tuple[Quote, Line]]:
    if all(linecache.getline(file, each.number).strip() == each.code for each in quotes):
        yield from ((each, (file, each.number)) for each in quotes)
        return
    lines = [line.strip() for line in linecache.getlines(file)]
    places = {quote: _numbers_of(quote.code, lines) for quote in quotes}
    shifts = {quote.number: numbers[0] - quote.number for quote, numbers in places.items() if len(numbers) == 1}
    known = sorted(shifts)
    for quote, numbers in places.items():
        # A text that the file has twice has moved as far as the neighbour above it, or the one below.
        above = max(bisect_left(known, quote.number) - 1, 0)
        below = bisect_right(known, quote.number)
        moved = {quote.number + shifts[number] for number in known[above : below + 1]}
        if not moved:
            moved = {quote.number}
        fitting = moved.intersection(numbers)
        if len(fitting) == 1:
            yield quote, (file, fitting.pop())


def _numbers_of(code: str, lines: list[str]) -> list[int]:
    """Returns the numbers of the lines with that code. If there are none, their comments may differ."""
    if exact := [number for number, line in enumerate(lines, 1) if line == code]:
        return exact
    return [number for number, line in enumerate(lines, 1) if _bare(line) == _bare(code)]


def _bare(code: str) -> str:
    return code.partition("#")[0].strip()
