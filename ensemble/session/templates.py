"""Finds and fills the placeholders in the file of a `templates` entry. All other bytes stay as they are."""

import codecs
from collections.abc import Iterator, Mapping

from resource_configs.regexes import regex

# Less is a placeholder here than in YAML, since decks have braces of their own: `${x}`, `{{1, 0}, {0, 1}}`.
_PLACEHOLDER = regex(
    r"\{\{(?P<escaped>\{\{[^{}\n]*\}\})\}\}"
    r"|\{\{ *(?P<name>[^\W\d][\w-]*(?:\.\w+)*|sandbox *:[^{}\n]*?) *\}\}"
)
_BY_MARK = {
    codecs.BOM_UTF16_LE: ("utf-16-le", "surrogatepass"),
    codecs.BOM_UTF16_BE: ("utf-16-be", "surrogatepass"),
}


def lines_with_placeholders(data: bytes) -> Iterator[tuple[int, list[str]]]:
    """Yields each line that has placeholders, with its number, as text and names in turn.

    Raises UnicodeError for damaged UTF-16.
    """
    for number, line in enumerate(data.decode(*_codec(data)).split("\n"), 1):
        pieces, done = [], 0
        for found in _PLACEHOLDER.finditer(line):
            if found["name"]:
                pieces += [line[done : found.start()], found["name"]]
                done = found.end()
        if pieces:
            yield number, [*pieces, line[done:]]


def fill(data: bytes, values: Mapping[str, str]) -> bytes:
    codec = _codec(data)
    text = _PLACEHOLDER.sub(lambda found: found["escaped"] or values[found["name"]], data.decode(*codec))
    return text.encode(*codec)


def _codec(data: bytes) -> tuple[str, str]:
    """Returns the encoding and the error handler that give the same bytes back."""
    return _BY_MARK.get(data[:2], ("utf-8", "surrogateescape"))
