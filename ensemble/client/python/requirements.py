"""Tells which lines of a requirements file name other files."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from os.path import dirname, join, normpath
from pathlib import Path

from resource_configs import textfile
from resource_configs.regexes import regex

INCLUDE = regex(r"(-[rc]|--requirement\b|--constraint\b)[ =]*(?!\w+://)(\S.*)")
LOCAL = regex(r"(?:(?:-e|--editable)[ =]*)?([./].*?|[^:\s]+\.(?:whl|zip|tar\.gz))(?:\[.*\])?")
_LINKS = regex(r"(?:-f|--find-links\b)[ =]*(?!\w+://)(\S.*)")


def without_comment(line: str) -> str:
    return re.sub(r"(^|\s)#.*", "", line).strip()


def unquoted(text: str) -> str:
    return text[1:-1] if text[0] == text[-1] and text[0] in "'\"" else text


def named_paths(lines: Iterable[str], beside: str, origin: str, seen: set[str]) -> Iterator[str]:
    """Yields the included files and the local packages. `beside` is the directory of the file that has the lines."""
    for line in map(without_comment, lines):
        if found := INCLUDE.fullmatch(line):
            if (file := normpath(join(beside, unquoted(found[2])))) not in seen:
                seen.add(file)
                yield file
                with contextlib.suppress(OSError):  # The build reports it.
                    yield from named_paths(
                        textfile.peek(Path(file)).splitlines(), dirname(file), origin, seen
                    )
        elif found := LOCAL.fullmatch(line) or _LINKS.fullmatch(line):
            yield join(origin, unquoted(found[1]))
