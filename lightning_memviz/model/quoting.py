"""Quotes the user's code without its secrets. Reports are passed around, and uploaded to loggers."""

import linecache
import re

_MASK = "***"
_COMMENT_OR_STRING = re.compile(
    r"""
    (?P<comment>\#[^\n]*)
    | (?P<long>\"\"\"|''') (?P<long_text>(?:\\.|.)*?) (?:(?P=long)|\Z)
    | (?P<short>["']) (?P<short_text>(?:\\.|[^\n])*?) (?:(?P=short)|(?=\n)|\Z)
    """,
    re.VERBOSE | re.DOTALL,
)
# A dict's key or an option, such as "input_ids", "bf16" or "cuda:0". A token is longer, or mixes cases and digits.
_PLAIN_WORD = re.compile(r"(?:[a-z]{1,12}\d{0,2}|[A-Z]{1,12}\d{0,2})(?:[_.:-](?:[a-z]{1,12}\d{0,2}|\d{1,2})){0,3}|")
_MAX_WORD_LENGTH = 24
# A password can be a plain word, so the name before it counts too.
_NAMES_A_SECRET = re.compile(r"(?i)(pass(word|wd|phrase)?|pwd|secret|token|key|auth\w*)[\"'\]]*\s*[=:(,]\s*\w?\Z")
# In a comment: an address, or a long word with a digit in it.
_TOKEN = re.compile(r"\w+://\S+|(?=[\w+/=-]*\d)[\w+/=-]{20,}")
_LOOK_BACK = 32  # characters, which is room for such a name


def quote_line(file: str, number: int) -> str:
    """Returns that line, with each string masked unless it is a short plain word."""
    lines = _masked_lines(file)
    if not 0 < number <= len(lines):
        return ""
    return lines[number - 1].strip()


_masked: dict[str, tuple[list[str], list[str]]] = {}  # by file: the lines that Python has cached, and ours


def _masked_lines(file: str) -> list[str]:
    """It masks the whole file, since a line can begin inside a string."""
    lines = linecache.getlines(file)
    if file not in _masked or _masked[file][0] is not lines:
        _masked[file] = lines, _COMMENT_OR_STRING.sub(_mask, "".join(lines)).split("\n")
    return _masked[file][1]


def _mask(match: re.Match[str]) -> str:
    if match["comment"]:
        return _TOKEN.sub(_MASK, match["comment"])
    quote = match["long"] or match["short"]
    text = match["long_text"] or match["short_text"] or ""
    before = match.string[max(match.start() - _LOOK_BACK, 0) : match.start()]
    if len(text) <= _MAX_WORD_LENGTH and _PLAIN_WORD.fullmatch(text) and not _NAMES_A_SECRET.search(before):
        return match[0]
    return quote + "\n".join([_MASK] * (text.count("\n") + 1)) + quote
