"""Makes an uncompressed zip archive. `zipfile` takes several times as long for hundreds of small files."""

import struct
import zlib
from collections.abc import Iterable

_VERSION, _UTF8_NAMES, _STORED, _MIDNIGHT, _FIRST_OF_1980 = 20, 0x800, 0, 0, 0x21


def of(files: Iterable[tuple[str, bytes]]) -> bytes:
    """Returns the archive of these files, each a name with its content. There must be fewer than 65,536."""
    pieces: list[bytes] = []
    directory, offset = [], 0
    for text, content in files:
        name, size = text.encode(), len(content)
        # The part that a file's own header and its entry in the directory have in common.
        facts = struct.pack("<5H", _VERSION, _UTF8_NAMES, _STORED, _MIDNIGHT, _FIRST_OF_1980)
        facts += struct.pack("<3I2H", zlib.crc32(content), size, size, len(name), 0)
        header = b"PK\3\4" + facts + name
        pieces += header, content
        directory.append(b"PK\1\2" + struct.pack("<H26s3H2I", _VERSION, facts, 0, 0, 0, 0, offset) + name)
        offset += len(header) + size
    entries, count = b"".join(directory), len(directory)
    end = b"PK\5\6" + struct.pack("<4H2IH", 0, 0, count, count, len(entries), offset, 0)
    return b"".join([*pieces, entries, end])
