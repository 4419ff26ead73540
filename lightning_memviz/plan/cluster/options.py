"""Tells a program's own options from the command that follows them."""

from collections.abc import Callable, Sequence


def split(words: Sequence[str], values_of: Callable[[str], int]) -> tuple[dict[str, str], list[str]]:
    """Returns each option with its value, and the rest. ``values_of`` tells how many words follow an option."""
    options: dict[str, str] = {}
    rest = list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        name, equals, value = word.partition("=")
        if not equals:
            count = values_of(name)
            value = " ".join(rest[:count])
            del rest[:count]
        options[name] = value
    return options, rest
