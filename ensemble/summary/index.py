"""Finds the stored row of a task or a pipeline, by its number or by a name, and collects the rows that change."""

import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import IntEnum

import msgspec
from msgspec import Raw

from ensemble.summary.files import Unusable, decode

TASKS_PER_PAGE = 64
PIPELINES_PER_PAGE = 8

_Page = tuple[list[str], list[Raw]]
"""The uids and the rows of consecutive numbers."""
_PAGE = msgspec.msgpack.Decoder(_Page)
_NO_ROW = Raw(msgspec.msgpack.encode(None))
_BUCKETS = 2048
_ENTRY = struct.Struct("<II")
"""The hash of a name, and a number that has had this name."""


class _Part(IntEnum):
    """The pages of all parts are numbered through, and a page's key modulo the number of parts gives its part."""

    TASKS = 0
    PIPELINES = 1
    TASK_NAMES = 2
    PIPELINE_NAMES = 3


ReadPage = Callable[[int], bytes | None]


class Table:
    """Holds rows by number, in pages that are read when they are needed, and a hash table of their names."""

    def __init__(self, read_page: ReadPage, rows: _Part, names: _Part, rows_per_page: int) -> None:
        self._read_page, self._rows_part, self._names_part = read_page, rows, names
        self._rows_per_page = rows_per_page
        self._pages: dict[int, _Page] = {}
        self._buckets: dict[int, bytes] = {}
        self.seen: dict[str, int] = {}
        """The number of each uid on the pages that have been read. It spares most lookups."""
        self._changed: set[int] = set()
        self._new_names: defaultdict[int, bytearray] = defaultdict(bytearray)

    def row(self, number: int) -> Raw:
        if (row := self.find(number)) is None:
            raise Unusable(f"the index lacks row {number}")
        return row

    def find(self, number: int) -> Raw | None:
        page, position = divmod(number, self._rows_per_page)
        uids, rows = self._page(page)
        return rows[position] if position < len(rows) and uids[position] else None

    def numbers_named(self, name: str) -> list[int]:
        """Returns the numbers that may have this name, in order. Most names have one, and nearly all are right."""
        code = _hash(name)
        bucket = self._bucket(code % _BUCKETS)
        wanted, found, at = code.to_bytes(4, "little"), set(), -1
        while (at := bucket.find(wanted, at + 1)) >= 0:
            if at % _ENTRY.size == 0:
                found.add(_ENTRY.unpack_from(bucket, at)[1])
        return sorted(found)

    def put(self, number: int, uid: str, row: bytes) -> None:
        page, position = divmod(number, self._rows_per_page)
        uids, rows = self._page(page)
        while (
            len(rows) <= position
        ):  # A task can be removed before it is stored, and a sweep's rest has no rows.
            uids.append("")
            rows.append(_NO_ROW)
        uids[position], rows[position] = uid, Raw(row)
        self._changed.add(page)

    def name(self, number: int, name: str) -> None:
        code = _hash(name)
        self._new_names[code % _BUCKETS] += _ENTRY.pack(code, number)

    def changed_pages(self) -> Iterator[tuple[int, bytes]]:
        """Yields the key and the content of each page that `put` and `name` have changed."""
        for page in sorted(self._changed):
            yield _key(self._rows_part, page), msgspec.msgpack.encode(self._pages[page])
        for bucket, entries in self._new_names.items():
            yield _key(self._names_part, bucket), self._bucket(bucket) + entries

    def _page(self, number: int) -> _Page:
        if (page := self._pages.get(number)) is None:
            data = self._read_page(_key(self._rows_part, number))
            page = self._pages[number] = ([], []) if data is None else decode(data, _PAGE)
            first = number * self._rows_per_page
            self.seen.update(zip(page[0], range(first, first + len(page[0])), strict=True))
        return page

    def _bucket(self, number: int) -> bytes:
        if (bucket := self._buckets.get(number)) is None:
            bucket = self._buckets[number] = self._read_page(_key(self._names_part, number)) or b""
        return bucket


def task_table(read_page: ReadPage) -> Table:
    """Returns the table of tasks, which are numbered by their index, and named by their uid and their path."""
    return Table(read_page, _Part.TASKS, _Part.TASK_NAMES, TASKS_PER_PAGE)


def pipeline_table(read_page: ReadPage) -> Table:
    """Returns the table of pipelines, which are named by their uid."""
    return Table(read_page, _Part.PIPELINES, _Part.PIPELINE_NAMES, PIPELINES_PER_PAGE)


def _key(part: _Part, page: int) -> int:
    return page * len(_Part) + part


def _hash(name: str) -> int:
    return zlib.crc32(name.encode(errors="surrogatepass"))
