"""Defines how the journal lies on disk: its segments, their batches and checksums, and the marker.

Each writer has a segment of its own, whose header names the segment before it and how much of that counts. The
marker is an empty file whose name gives the last segment and its committed length. See docs/journal.md.
"""

import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

FOLDER = "journal"
MARKER_FOLDER = "committed"
"""It holds nothing but the marker, so that one call lists it, and a rename cannot fall between two."""
FORMAT_1 = "journal.jsonl"
"""The name of a format 1 journal, in the session's directory. It can stand before the first segment."""

_MARKER = re.compile(r"(\d+-[0-9a-f]+)\.(\d+)")
_SEGMENT = re.compile(r"\d+-[0-9a-f]+\.jsonl")
_CHECKSUM_START = b'{"crc32":"'
_CHECKSUM_SIZE = len(b'{"crc32":"01234567"}\n')


class Position(Struct, frozen=True, gc=False):
    """Names a place in the journal between two batches."""

    segment: str = ""
    """Empty at the journal's start."""
    offset: int = 0
    checksum: int = 0
    """Of the segment up to here."""
    records: int = 0
    """How many are before it in the whole journal. In format 1 it counts lines."""


class Header(Struct, frozen=True, omit_defaults=True):
    """Is the first batch of a segment."""

    format: int
    after: str = ""
    length: int = 0
    """How many bytes of the segment `after` belong to the journal."""


class Extent(NamedTuple):
    """Names a segment, and how many of its bytes belong to the journal."""

    segment: str
    length: int

    @property
    def marker(self) -> str:
        return f"{self.segment}.{self.length}"


def number_of(segment: str) -> int:
    return 0 if segment in ("", FORMAT_1) else int(segment.partition("-")[0])


def file_of(session: Path, segment: str) -> Path:
    return session / FORMAT_1 if segment == FORMAT_1 else session / FOLDER / f"{segment}.jsonl"


def segments_among(names: list[str]) -> list[str]:
    """Returns the segments in a listing of the journal's folder, oldest first."""
    return sorted((name.removesuffix(".jsonl") for name in names if _SEGMENT.fullmatch(name)), key=number_of)


def marker_among(names: list[str]) -> Extent | None:
    """Returns what the marker in a listing says. A copy made during a run can have caught several."""
    found = [Extent(match[1], int(match[2])) for name in names if (match := _MARKER.fullmatch(name))]
    return max(found, key=lambda each: (number_of(each.segment), each.length), default=None)


def sealed(lines: bytes, checksum: int) -> tuple[bytes, int]:
    """Returns these lines as a batch, and its checksum, which goes on from that of the batch before."""
    checksum = zlib.crc32(lines, checksum)
    return lines + _checksum_line(checksum), checksum


class BadChecksum(ValueError):
    pass


def batches_in(data: bytes, checksum: int) -> Iterator[tuple[bytes, int, int]]:
    """Yields the lines of each whole batch, its size and its checksum. Raises `BadChecksum`."""
    start = 0
    while (end := data.find(b"\n" + _CHECKSUM_START, start) + 1) and end + _CHECKSUM_SIZE <= len(data):
        lines = data[start:end]
        checksum = zlib.crc32(lines, checksum)
        if not data.startswith(_checksum_line(checksum), end):
            raise BadChecksum("the checksum after it does not match")
        yield lines, len(lines) + _CHECKSUM_SIZE, checksum
        start = end + _CHECKSUM_SIZE


def _checksum_line(checksum: int) -> bytes:
    return b'%b%08x"}\n' % (_CHECKSUM_START, checksum)
