"""Reads a text file that a person has saved, in UTF-8 or UTF-16."""

import json
from pathlib import Path
from typing import BinaryIO

from resource_configs.errors import ConfigError

MAX_BYTES = 256 * 2**20
_REMEDY = "Save it as UTF-8 text (a workbook as CSV), and unpack it if it is compressed."


def peek(path: Path) -> str:
    """Returns the text of a file that is another program's to judge. What cannot be decoded is replaced."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "replace")


def read_text(path: Path) -> str:
    """Returns a file's text, with `\\n` at the ends of its lines. Raises `ConfigError` for any other encoding.

    A guess at a legacy encoding could silently change a command or a file name.
    """
    try:
        with path.open("rb") as stream:
            if path.stat().st_size > MAX_BYTES:
                raise _too_large(path)
            return read_stream(stream, path)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}. Check the path.") from None


def read_stream(stream: BinaryIO, path: object) -> str:
    """Does as `read_text` for an open file, which errors call `path`."""
    if len(data := stream.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise _too_large(path)
    encoding = json.detect_encoding(data)
    if encoding.startswith("utf-32"):
        raise ConfigError(
            f"{path}: the file's encoding is {encoding.upper()}, not UTF-8 or UTF-16. {_REMEDY}"
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ConfigError(
            f"{path}:{line}: the file is not UTF-8 or UTF-16 text; its encoding may be Windows-1252. {_REMEDY}"
        ) from None
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise ConfigError(f"{path}:{line}: this is not a text file (it has a NUL character). {_REMEDY}")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _too_large(path: object) -> ConfigError:
    return ConfigError(f"{path}: the file is over {MAX_BYTES >> 20} MiB. Use a sweep, or split the run.")
