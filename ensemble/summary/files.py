"""Defines how the summary and the index lie on disk. See docs/journal.md.

Each file is written once, under a new name. The index is a set of compressed pages, spread over a few files, and a
summary says where each page is. All is checked as it is read, and whatever is wrong with it raises `Unusable`.
"""

import contextlib
import re
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from ensemble.journal.disk import Disk
from ensemble.journal.segments import Position

FOLDER = "summary"
_NAME = re.compile(r"\.?(\d+)-[0-9a-f]+\.(summary|index)(\.[0-9a-f]+)?")
"""With the dot and the last part, it is a file that has not been finished."""
_SUMMARIES_KEPT = 3
"""A reader may still be at work on an older one."""

T = TypeVar("T")


class Unusable(Exception):
    """A summary or its index is missing, damaged, or not this journal's. The journal has to be replayed."""


class IndexFile(Struct, array_like=True):
    """Describes a file of the index, and the pages in it that no later file has replaced."""

    name: str
    size: int
    checksum: int
    keys: list[int] = []
    """Those of the pages, in ascending order. Three lists are read several times as fast as one dict."""
    offsets: list[int] = []
    sizes: list[int] = []

    def pages(self) -> Iterator[tuple[int, int, int]]:
        """Yields the key, the offset and the size of each page."""
        return zip(self.keys, self.offsets, self.sizes, strict=True)


class Summary(Struct):
    """Is the content of a summary's file."""

    layout: str
    """Names the types of all that is stored. Another version's summary is not used."""
    position: Position
    """The end of the records that it sums up."""
    files: list[IndexFile]
    """Oldest first."""
    head: msgspec.Raw
    """The state without its pipelines and tasks."""
    totals: msgspec.Raw


def decode(data: bytes | msgspec.Raw, decoder: "msgspec.msgpack.Decoder[T]") -> T:
    try:
        return decoder.decode(data)
    except msgspec.DecodeError as error:
        raise Unusable(str(error)) from None


_SUMMARY = msgspec.msgpack.Decoder(Summary)


class Folder:
    """Reads and writes the files of one session's summaries."""

    def __init__(self, session: Path, disk: Disk) -> None:
        self._path, self._disk = session / FOLDER, disk

    def summaries(self) -> Iterator[Summary]:
        """Yields the summaries that are whole and have all their files, the latest first."""
        names = self._names()
        for name in _summaries_among(names):
            with contextlib.suppress(Unusable):
                summary = self._summary(name)
                if all(file.name in names for file in summary.files):
                    yield summary

    def page(self, files: list[IndexFile], key: int) -> bytes | None:
        """Returns a page of the index, or None if it has no such page."""
        for file in files:
            at = bisect_left(file.keys, key)
            if at < len(file.keys) and file.keys[at] == key:
                return _unpack(self._read(file.name, file.offsets[at], file.sizes[at]))
        return None

    def check(self, files: list[IndexFile]) -> None:
        """Reads all of an index, and raises `Unusable` if any of it is damaged."""
        for file in files:
            self._whole(file)

    def write(self, summary: Summary, pages: Iterable[tuple[int, bytes]]) -> None:
        """Writes a summary whose index is that of `summary.files` with these new pages. Raises `OSError`."""
        self._disk.names(self._path.parent)  # A session that has just been deleted must not come back.
        self._disk.make_directory(self._path)
        serial = 1 + max((_serial(name) for name in self._names()), default=0)
        stem = f"{serial:06}-{self._disk.unique_word()}"
        packed = {key: zlib.compress(page, 1) for key, page in pages}
        files = self._absorb(summary.files, packed)
        if packed:
            keys = sorted(packed)
            sizes = [len(packed[key]) for key in keys]
            offsets = [0, *accumulate(sizes[:-1])]
            data = b"".join(packed[key] for key in keys)
            self._disk.write_whole(self._path / f"{stem}.index", data)
            files.append(IndexFile(f"{stem}.index", len(data), zlib.crc32(data), keys, offsets, sizes))
        data = msgspec.msgpack.encode(msgspec.structs.replace(summary, files=files))
        self._disk.write_whole(self._path / f"{stem}.summary", zlib.compress(data, 1))

    def remove_old(self) -> None:
        """Removes all but the latest summaries and their files. It spares what another writer may have under way."""
        names = self._names()
        summaries = _summaries_among(names)[:_SUMMARIES_KEPT]
        needed = set(summaries)
        for name in summaries:
            with contextlib.suppress(Unusable):
                needed.update(file.name for file in self._summary(name).files)
        for name in names - needed:
            if summaries and _serial(name) < _serial(summaries[-1]):
                self._disk.remove(self._path / name)

    def _absorb(self, files: list[IndexFile], packed: dict[int, bytes]) -> list[IndexFile]:
        """Moves the pages of small or mostly replaced files into `packed`, and returns the other files.

        Each file that stays is more than twice the size of those after it. So there are few, and a page is seldom
        copied.
        """
        kept: list[IndexFile] = []
        new_size = sum(map(len, packed.values()))
        replaced = set(packed)
        for file in reversed(files):
            left = [page for page in file.pages() if page[0] not in replaced]
            used = sum(size for _, _, size in left)
            if used > 2 * new_size and 2 * used > file.size:
                keys, offsets, sizes = map(list, zip(*left, strict=True))
                kept.insert(0, IndexFile(file.name, file.size, file.checksum, keys, offsets, sizes))
            elif left:
                data = self._whole(file)
                packed |= {key: data[offset : offset + size] for key, offset, size in left}
                new_size += used
        return kept

    def _names(self) -> set[str]:
        try:
            return {name for name in self._disk.names(self._path) if _NAME.fullmatch(name)}
        except OSError:
            return set()

    def _summary(self, name: str) -> Summary:
        return decode(_unpack(self._read(name)), _SUMMARY)

    def _whole(self, file: IndexFile) -> bytes:
        data = self._read(file.name)
        if zlib.crc32(data) != file.checksum:
            raise Unusable(f"{file.name} is damaged")
        return data

    def _read(self, name: str, offset: int = 0, size: int = -1) -> bytes:
        try:
            return self._disk.read(self._path / name, offset, size)
        except OSError as error:
            raise Unusable(str(error)) from None


def _unpack(data: bytes) -> bytes:
    """Decompresses, which also checks the length and a checksum."""
    try:
        return zlib.decompress(data)
    except zlib.error as error:
        raise Unusable(str(error)) from None


def _serial(name: str) -> int:
    return int(name.lstrip(".").partition("-")[0])


def _summaries_among(names: set[str]) -> list[str]:
    """Returns the summaries in a listing, the latest first."""
    found = (name for name in names if name.endswith(".summary"))
    return sorted(found, key=lambda name: (_serial(name), name), reverse=True)
