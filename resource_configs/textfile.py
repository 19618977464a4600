"""Reads a text file that a person has saved, with whatever editor."""

import codecs
import re
from pathlib import Path

from resource_configs.errors import ConfigError

MAX_BYTES = 256 * 2**20

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
    b"{\\rtf": "rich text",
}


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            too_large = path.stat().st_size > MAX_BYTES
            data = b"" if too_large else stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}. Check the path.") from None
    if too_large or len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: the file is over {MAX_BYTES >> 20} MiB. Use a sweep, or split the run.")
    for mark, kind in _OTHER_FORMATS.items():
        if data.startswith(mark):
            raise ConfigError(
                f"{path}: this file is {kind}. Save it as plain text (a table as CSV) in UTF-8."
            )
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # A guess at a legacy encoding could silently change a command or a file name.
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}:{line}: the file is not UTF-8 text; its encoding may be Windows-1252. Save it as UTF-8."
        ) from None
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise ConfigError(
            f"{path}:{line}: this is not a text file (it has a NUL character). Save it as UTF-8."
        )
    return text.lstrip("\ufeff")


def _encoding(data: bytes) -> str:
    if marked := next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None):
        return marked
    # Without a mark, UTF-16 shows in the zero byte of each ASCII character.
    if re.match(rb"(?:[^\0]\0){2}", data):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){2}", data) else "utf-8"
