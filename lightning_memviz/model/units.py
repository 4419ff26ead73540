"""This module parses and formats sizes and names, as people type and read them."""

import re
from collections.abc import Iterable, Sequence
from fractions import Fraction

from lightning_memviz.errors import MemvizError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_NUMBER = r"(\d{1,20}(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(i?b?)|b|bytes?)?", re.IGNORECASE)
_PERCENT = re.compile(rf"{_NUMBER}\s*%")


def parse_size(text: str) -> int:
    """Returns the bytes in ``40GB`` (powers of 1000), or in ``40 GiB`` and ``1.5g`` (powers of 1024)."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise MemvizError(f"{text!r} is not a size: write it like 40GB, '40 GiB' or 1.5g")
    number, prefix, suffix = match.groups()
    if not prefix:
        return int(Fraction(number))
    power = "kmgt".index(prefix.lower()) + 1
    if suffix.lower() == "b":
        return int(Fraction(number) * 1000**power)
    return int(Fraction(number) * 1024**power)


def parse_option(name: str, text: str) -> int:
    """Returns the bytes of a size on a GPU. A small number with no unit was not meant as bytes, so it is refused."""
    size = parse_size(text)
    if not text.strip()[-1].isalpha() and float(text) and size < MIB:
        raise MemvizError(f"{name} {text} has no unit: write it like {text.strip()}GiB or {text.strip()}MiB")
    return size


def parse_tolerance(text: str, baseline: int) -> int:
    """Returns the bytes of growth that ``2%`` of the baseline allows, or a size such as ``100MiB``."""
    text = text.strip()
    if match := _PERCENT.fullmatch(text):
        return int(Fraction(match[1]) * baseline / 100)
    # A bare 2 or 0.02 could mean bytes, percent or a fraction.
    if _SIZE.fullmatch(text) and (text[-1].isalpha() or not float(text)):
        return parse_size(text)
    raise MemvizError(f"{text!r} is not a tolerance: write it with a unit, like 2% or 100MiB")


def format_size(size: int, *, signed: bool = False) -> str:
    """Returns a text such as ``512 B``, ``3.5 KiB`` or ``1.79 GiB``. No size is rounded to zero."""
    sign = ""
    if size < 0:
        sign = "-"
    elif signed and size:
        sign = "+"
    for unit, scale, digits in (("GiB", GIB, 2), ("MiB", MIB, 1), ("KiB", KIB, 1)):
        if abs(size) >= scale:
            return f"{sign}{abs(size) / scale:,.{digits}f} {unit}"
    return f"{sign}{abs(size)} B"


def format_share(part: int, whole: int) -> str:
    if not whole:
        return "0%"
    share = part / whole
    if 0 < share <= 0.005:  # it would be rounded to 0%
        return "<1%"
    return f"{share:.0%}"


def format_ranks(ranks: Iterable[int]) -> str:
    """Returns a text such as ``rank 3`` or ``ranks 1-4, 7``."""
    ordered = sorted(set(ranks))
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    present = set(ordered)
    firsts = [rank for rank in ordered if rank - 1 not in present]
    lasts = [rank for rank in ordered if rank + 1 not in present]
    listed = ", ".join(map(_format_range, firsts, lasts))
    return f"ranks {listed}"


def _format_range(first: int, last: int) -> str:
    if first == last:
        return str(first)
    return f"{first}-{last}"


def count_of(number: int, noun: str) -> str:
    """Returns ``1 block`` or ``2 blocks``."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}s"


def format_names(names: Sequence[str], most: int = 3) -> str:
    """Returns a text such as ``a, b, c and 4 more``."""
    listed = ", ".join(names[:most])
    if len(names) > most:
        return f"{listed} and {len(names) - most} more"
    return listed


def layer_label(layer: str) -> str:
    return layer or "(top level)"


def printable(text: str) -> str:
    """Spells out the control characters in a text, so that a name cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()
